"""The options, progress line, table and JSON file that every benchmark shares."""

import argparse
import json
import platform
import re
import statistics
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import sparse_linear as sl
from harness.measure import Rounds
from harness.workloads import positive
from sparse_linear._core.kernels import kernels_for
from sparse_linear._core.native import cpu_module
from sparse_linear._core.reference import REFERENCE

Row = dict[str, Any]

RATIO_HEADING = "Time / ours"

_tables: list[list[list[str]]] = []  # those that sum up this run, which are saved with it


def parse(parser: argparse.ArgumentParser, seconds: float = 1.0) -> argparse.Namespace:
    add = parser.add_argument
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--threads", type=positive, default=torch.get_num_threads())
    add("--seconds", type=float, default=seconds, help="time to spend on each measurement")
    add("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    _tables.clear()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of PyTorch")
    if options.json is not None and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json must name a file in a folder that exists, but is {options.json}")
    if kernels_for(torch.empty(0, device=options.device)) is REFERENCE:
        parser.error(f"no native kernels run on {options.device}; see `python -m sparse_linear`")
    torch.set_num_threads(options.threads)
    return options


def progress(message: str) -> None:
    print(f"... {message}", file=sys.stderr, flush=True)


@contextmanager
def leaving_out_on_failure(name: str, ours: str) -> Iterator[None]:
    """A peer may be wrong, out of memory or not implemented. We may not."""
    try:
        yield
    except RuntimeError as error:
        if name == ours:
            raise
        print(f"{name} is left out: {error}")


def machine(device: torch.device) -> dict[str, Any]:
    cpu_info = Path("/proc/cpuinfo")
    facts = r"cpu family\s*: (.*)\nmodel\s*: (.*)\nmodel name\s*: (.*)"
    found = re.search(facts, cpu_info.read_text()) if cpu_info.exists() else None
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processor": found.expand(r"\3 (family \1, model \2)") if found else platform.machine(),
        "instruction set": cpu_module.instruction_set(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "sparse_linear": sl.__version__,
    }


def megabytes(count: int | None) -> str:
    return "-" if count is None else f"{count / 1e6:.1f}"


def print_table(lines: list[list[str]], is_kept: bool = True) -> None:
    """The first column is aligned to the left, and the rest to the right."""
    if is_kept:
        _tables.append(lines)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


def timings(rounds: Rounds, ours: str) -> dict[str, Row]:
    """A ratio is a contender's best time over ours, so above 1 is our win.

    Its spread is the least and the greatest of the ratios within a round, between which it lies.
    A contender that left the race early has none.
    """
    results = {}
    for name, seconds in rounds.items():
        ratios = [theirs / our for theirs, our in zip(seconds, rounds[ours], strict=False)]
        has_spread = len(seconds) == len(rounds[ours]) > 1 and name != ours
        results[name] = {
            "seconds": min(seconds),
            "seconds_by_round": seconds,
            "ratio": min(seconds) / min(rounds[ours]),
            "spread": [min(ratios), max(ratios)] if has_spread else None,
        }
    return results


def ratio_cell(timing: Row) -> str:
    spread = " ({:.2f}-{:.2f})".format(*timing["spread"]) if timing["spread"] else ""
    return f"{timing['ratio']:.2f}{spread}"


def ranked(about: Row, rounds: Rounds, peaks: dict[str, int | None], ours: str) -> Row:
    """One race, with the ratio and the spread of its fastest peer."""
    contenders = {
        name: timing
        | {"rows_per_second": about["rows"] / timing["seconds"], "peak_bytes": peaks.get(name)}
        for name, timing in timings(rounds, ours).items()
    }
    peer = min(rounds.keys() - {ours}, key=lambda name: contenders[name]["seconds"])
    outcome = {key: contenders[peer][key] for key in ("ratio", "spread")}
    outcome["our_seconds"] = contenders[ours]["seconds"]
    return about | {"contenders": contenders, "fastest_peer": peer} | outcome


def print_race(race: Row) -> None:
    title = "{workload}, {mode}: {rows:,} x {features:,} with {nnz:,} entries, {width} outputs"
    print("\n" + title.format(**race))
    lines = [["", "ms", "rows/s", "peak MB", RATIO_HEADING]]
    for name, result in race["contenders"].items():
        peak = megabytes(result["peak_bytes"])
        speed = [f"{result['seconds'] * 1e3:.3f}", f"{result['rows_per_second']:,.0f}"]
        lines.append([name, *speed, peak, ratio_cell(result)])
    print_table(lines, is_kept=False)
    if trials := race.get("trial_seconds"):
        print("ms in trials:", "; ".join(f"{name} {s * 1e3:.3f}" for name, s in trials.items()))
    sys.stdout.flush()


def run_races(of_each_workload: Iterable[list[Row]], options: argparse.Namespace) -> None:
    races: list[Row] = []
    for more in of_each_workload:
        for race in more:
            print_race(race)
        races += more
        save({"races": races}, options)  # in case a later one is interrupted
    modes = list(dict.fromkeys(race["mode"] for race in races))
    ratios: dict[str, dict[str, str]] = {}
    milliseconds: dict[str, list[float]] = {}
    for race in races:
        ratios.setdefault(race["workload"], {})[race["mode"]] = ratio_cell(race)
        milliseconds.setdefault(race["workload"], []).append(race["our_seconds"] * 1e3)
    means = {
        mode: statistics.geometric_mean(r["ratio"] for r in races if r["mode"] == mode)
        for mode in modes
    }
    print("\nThe fastest peer's time over ours (least-greatest over rounds)")
    lines = [["", *modes, "Ours, ms"]]
    for name, by_mode in ratios.items():
        times = "/".join(f"{each:.3g}" for each in milliseconds[name])
        lines.append([name, *(by_mode.get(mode, "-") for mode in modes), times])
    print_table([*lines, ["Geometric mean", *(f"{means[mode]:.2f}" for mode in modes), ""]])
    save({"races": races, "geometric_means": means}, options)
    print_machine(options.device)


def sweep(title: str, along: str, points: list[float], unit: str, lines: Row) -> Row:
    """Each of `lines` has a measurement, in `unit`, for each of `points`."""
    print(f"\n{title}, {unit}")
    numbers = zip(points, *lines.values(), strict=True)
    cells = ([f"{point:,.8g}", *(f"{y:,.2f}" for y in ys)] for point, *ys in numbers)
    print_table([[along, *lines], *cells], is_kept=False)
    return {"title": title, "along": along, "points": points, "unit": unit, "lines": lines}


def print_machine(device: torch.device) -> None:
    print("; ".join(f"{name}: {fact}" for name, fact in machine(device).items()))


def save(results: Row, options: argparse.Namespace) -> None:
    if options.json is not None:
        results = {"machine": machine(options.device), "tables": _tables, **results}
        options.json.write_text(json.dumps(results, indent=1) + "\n")
