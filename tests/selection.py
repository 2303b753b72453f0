"""Which tests a bare `pytest` runs: those that are quick, and need only the light packages.

Naming files or folders runs all that is in them.
"""

from collections import Counter
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
EMULATED = "need the CUDA emulator, which takes a compiler and two minutes to build"
SLOW = "are slow, or need much memory or a large package"
HEAVY_PATHS = {
    "tools": "need Lightning, Transformers and other large packages",
    "export": "need ONNX Runtime, IREE and a compiler",
    "scripts": "run the examples and benchmarks",
    "distributed/test_distributed.py": "start several processes",
    "gpu": EMULATED,
    **{
        f"backends/test_{name}.py": EMULATED
        for name in ("cpu_plans", "cuda_fallback", "cuda_kernels", "cuda_plans", "emulator")
    },
}


def add_options(parser):
    def add(name, text):
        parser.addoption(f"--{name}", action="store_const", const=name, dest="tier", help=text)

    add("rest", "run what a bare pytest leaves out, except the tests marked extended")
    add("all", "run every test; this needs the test-all extra, and 9 GB of memory")


def _heavy_path(path):
    return next((name for name in HEAVY_PATHS if path.is_relative_to(TESTS / name)), None)


def _why_not_light(item):
    if name := _heavy_path(item.path):
        return HEAVY_PATHS[name]
    if item.get_closest_marker("slow") or item.get_closest_marker("extended"):
        return SLOW
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return EMULATED if any(isinstance(p, str) and p == "emulator" for p in parameters) else None


class Selection:
    def __init__(self, config):
        is_bare = config.args_source != pytest.Config.ArgsSource.ARGS
        self.tier = config.option.tier or ("light" if is_bare else "all")
        self.left_out = Counter()

    def pytest_ignore_collect(self, collection_path):
        return True if self.tier == "light" and _heavy_path(collection_path) else None

    def pytest_collection_modifyitems(self, config, items):
        if self.tier == "all":
            return
        kept, dropped = [], []
        for item in items:
            why = _why_not_light(item)
            is_rest = why is not None and not item.get_closest_marker("extended")
            (kept if (is_rest if self.tier == "rest" else why is None) else dropped).append(item)
        self.left_out.update(map(_why_not_light, dropped))
        config.hook.pytest_deselected(items=dropped)
        items[:] = kept

    def pytest_terminal_summary(self, terminalreporter):
        if self.tier != "light":
            return
        terminalreporter.section("left out")
        for why, count in self.left_out.items():
            terminalreporter.line(f"{count} cases that {why}")
        for why in dict.fromkeys(HEAVY_PATHS.values()):
            paths = ", ".join(f"tests/{name}" for name in HEAVY_PATHS if HEAVY_PATHS[name] == why)
            terminalreporter.line(f"{paths}, which {why}")
        terminalreporter.line('To run them too: pip install ".[test-all]" && pytest --all')
