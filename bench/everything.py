"""Runs every benchmark that the manual cites, and rewrites its tables and charts.

Each table of docs/performance.md follows a comment that names its run. It takes up to half an hour
on two cores, which must be idle.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from harness import ROOT, charts

RUNS = {
    "text": "tasks text --rounds=2 --data",
    "product": "speed product --batches=6 --seconds=0.15 --no-memory",
    "step": "speed step --batches=16 --seconds=0.15",
    "random product": "speed product --random=7 --batches=6 --seconds=0.15 --no-memory",
    "random step": "speed step --random=7 --batches=16 --seconds=0.15",
    "overhead": "speed overhead",
    "embeddings": "speed embeddings --seconds=0.4",
    "density": "speed density --seconds=0.1",
    "growth": "speed growth --seconds=0.2",
    "sampled": "tasks sampled --rounds=2 --data",
    "logistic": "tasks logistic --rounds=2",
    "estimators": "tasks estimators --epochs=4 --seeds=1 --data",
    "runtimes": "serving runtimes --seconds=0.3 --data",
    "int8": "serving int8 --seconds=0.4 --data",
    "loading": "data loading --seconds=0.3",
    "operations": "data operations 1024x400 --seconds=0.1",
    "ids": "data ids --seconds=0.5",
    "ranks": "distributed ranks",
    "sharded": "distributed sharded --steps=20",
}
CHARTS = ("product", "density")
PACKAGES = ("torch", "numpy", "scipy", "pandas", "scikit-learn", "onnxruntime", "fbgemm-gpu-cpu")


def measured(name: str, file: Path, text: Path | None) -> Any:
    command, *arguments = RUNS[name].split()
    if arguments[-1] == "--data":
        arguments = arguments[:-1] if text is None else [*arguments, str(text)]
    if not file.exists():
        script = [sys.executable, str(ROOT / f"bench/{command}.py"), *arguments]
        subprocess.run([*script, f"--json={file.with_suffix('.part')}"], check=True)
        file.with_suffix(".part").rename(file)
    return json.loads(file.read_bytes())


def markdown(lines: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(lines[0]) - 1)]
    return "\n".join(f"|{'|'.join(cells)}|" for cells in (lines[0], rule, *lines[1:]))


def setting(machine: dict[str, Any], text: Path | None) -> str:
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    data = "Python's standard library" if text is None else f"`{text.name}`"
    hardware = "{threads} threads of an {processor}, with {instruction set}".format_map(machine)
    return (
        f"These figures are from one run on {hardware}, and the device `{machine['device']}`.\n"
        + (f"The text is {data}. The versions are {versions}.")
    )


def filled(page: str, name: str, content: str) -> str:
    place = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    if not place.search(page):
        sys.exit(f"error: the page has no place marked <!-- {name} -->")
    return place.sub(lambda _: f"\n{content}\n\n", page, count=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, help="the data of the text tasks, as for examples/text_classifier.py")
    add("--results", type=Path, help="keep the results in this folder, and resume from it")
    add("--docs", type=Path, default=ROOT / "docs", help="the folder of performance.md")
    options = parser.parse_args()
    path, results = options.docs / "performance.md", {}
    page = path.read_text("utf-8")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.results or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for number, name in enumerate(RUNS, 1):
            print(f"\n[{number} of {len(RUNS)}] {name}", flush=True)
            results[name] = measured(name, folder / f"{name}.json", options.text)
    for name, result in results.items():
        page = filled(page, name, "\n\n".join(map(markdown, result["tables"])))
        if name in CHARTS:
            charts.figure_of(result).savefig(options.docs / f"{name}.png", dpi=100)
    machine = next(iter(results.values()))["machine"]
    path.write_text(filled(page, "setting", setting(machine, options.text)), "utf-8")


if __name__ == "__main__":
    main()
