"""Shows how a lazy Adam step grows with the stored entries, and with the features.

Along the features, every layer gets the same batches with their columns spread further apart. So
the entries and the touched rows stay the same, and only the caches can tell the layers apart.
"""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp
import torch
from harness import measure, report, workloads
from harness.measure import Task
from harness.workloads import Shape, Workload
from peers.layers import OURS

from parts import step

FACTORS = (1, 10, 100)
BATCHES = 8
MODE = "lazy Adam"


def spread(load: Workload, factor: int) -> Workload:
    random = np.random.default_rng(0)
    column = np.arange(load.features) * factor + random.integers(factor, size=load.features)
    column, size = column.astype(np.int32), (load.rows, load.features * factor)
    batches = [sp.csr_array((x.data, column[x.indices], x.indptr), size) for x in load.batches]
    return replace(load, name=f"{size[1]:,} features", batches=batches)


def new_step(sizes: tuple[int, int, int], device: torch.device) -> Task:
    """The optimizer's state is already there, so that only a step's own memory is weighed."""
    rows, features, width = sizes
    weight = torch.zeros(features, width, device=device)
    task = step.task_of(*step.ours(MODE, weight, weight[0]), torch.ones(rows, width, device=device))
    task.run(sp.csr_array((rows, features), dtype=np.float32))
    return task


def sweeps(
    along: str, loads: list[Workload], size: str, options: argparse.Namespace
) -> list[report.Row]:
    times, peaks = [], []
    for load in loads:
        times.append(step.race(load, MODE, options)["contenders"][OURS]["seconds"] * 1e3)
        make = partial(new_step, (load.rows, load.features, load.width), options.device)
        peaks.append(measure.peak_bytes(make, load.batches[0], options.device))
    points = [load.describe()[size] for load in loads]
    results = [report.sweep("time of a step", along, points, "ms", {OURS: times})]
    if None not in peaks:
        megabytes = [peak / 1e6 for peak in peaks]
        results.append(report.sweep("memory of a step", along, points, "MB", {OURS: megabytes}))
    cells = zip(points, times, peaks, strict=True)
    lines = ([f"{point:,}", f"{ms:.3g}", report.megabytes(peak)] for point, ms, peak in cells)
    report.print_table([[along.capitalize(), "ms", "Peak MB"], *lines])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("rows", 256), ("features", 100_000), ("width", 16)):
        parser.add_argument(f"--{name}", type=workloads.positive, default=default, help="at first")
    options = report.parse(parser)
    shape = Shape(options.rows, options.features, 100, options.width, skew=0.0)
    large = replace(shape, features=shape.features * FACTORS[-1])
    taller = [
        workloads.synthetic(f"{rows:,} rows", replace(large, rows=rows), BATCHES)
        for rows in (shape.rows * factor for factor in FACTORS)
    ]
    first = workloads.synthetic("", shape, BATCHES)
    results = sweeps("stored entries", taller, "nnz", options)
    results += sweeps("features", [spread(first, f) for f in FACTORS], "features", options)
    report.save({"sweeps": results}, options)
    report.print_machine(options.device)
