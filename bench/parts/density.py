"""Fills a batch more and more, to show where a dense product overtakes SparseLinear.

Columns are uniform, and the dense product is given its input already dense.
"""

import argparse

import numpy as np
import scipy.sparse as sp
from harness import report
from harness.workloads import Workload, positive
from peers.layers import OURS

from parts import product

PERCENTS = [0.1, 0.3, 1, 3, 10, 20, 30, 50, 100]
NAMES = (OURS, "dense GEMM")
BATCHES = 4


def filled(percent: float, options: argparse.Namespace) -> Workload:
    draws = np.random.default_rng(0).random((BATCHES, options.rows, options.features), np.float32)
    batches = [sp.csr_array((1 + x) * (x < percent / 100)) for x in draws]
    return Workload(f"{percent}% full", batches, options.width)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("rows", 256), ("features", 20_000), ("width", 128)):
        parser.add_argument(f"--{name}", type=positive, default=default)
    options = report.parse(parser)
    loads = (filled(percent, options) for percent in PERCENTS)
    by_density = [product.races(load, options, NAMES, weigh=False) for load in loads]
    sweeps = []
    for races in zip(*by_density, strict=True):
        times = {n: [race["contenders"][n]["seconds"] * 1e3 for race in races] for n in NAMES}
        sweeps.append(report.sweep(races[0]["mode"], "% of entries stored", PERCENTS, "ms", times))
    lines = [["% stored", *map(str, PERCENTS)]]
    for races in zip(*by_density, strict=True):
        lines.append([races[0]["mode"], *(f"{race['ratio']:.3g}" for race in races)])
    report.print_table(lines)
    report.save({"sweeps": sweeps}, options)
    report.print_machine(options.device)
