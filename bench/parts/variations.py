"""Changes one thing about a workload at a time, to show where the gain holds and where it ends.

The peers always run at their best instruction set.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from harness import report, workloads
from harness.workloads import Shape, Workload
from peers.layers import CONTENDERS

from parts import product, step
from sparse_linear._core.native import cpu_module

BATCHES = 16
SPARSE_CONTENDERS = [name for name, kind in CONTENDERS.items() if not kind.needs_dense_input]


def with_int64_indices(load: Workload) -> Workload:
    batches = [x.copy() for x in load.batches]
    for x in batches:
        x.indices, x.indptr = x.indices.astype(np.int64), x.indptr.astype(np.int64)
    return replace(load, name="int64 indices", batches=batches)


def variations(shape: Shape) -> Iterator[Workload]:
    """A setting that one of these needs holds until the next is asked for."""
    changes = {
        **{f"{width} outputs": {"width": width} for width in (3, 24, 100, 300, 768)},
        **{f"{rows:,} rows": {"rows": rows} for rows in (max(shape.rows // 32, 1), shape.rows * 8)},
        "uniform columns": {"skew": 0.0},
        "one very long row": {"first_row": 4 * shape.rows * shape.per_row},
    }
    load = workloads.synthetic("unchanged", shape, BATCHES)
    yield load
    for name, change in changes.items():
        yield workloads.synthetic(name, replace(shape, **change), BATCHES)
    yield with_int64_indices(load)
    yield replace(load, name="bfloat16", dtype=torch.bfloat16)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield replace(load, name="one thread")
    torch.set_num_threads(threads)

    if (best := cpu_module.instruction_set()) == "avx512":
        cpu_module.use_instruction_set("avx2")
        cpu_module.measure_strategies()  # or it would inherit AVX-512's choices
        yield replace(load, name="AVX2")
        cpu_module.use_instruction_set(best)
        cpu_module.measure_strategies()


def races(load: Workload, options: argparse.Namespace) -> list[report.Row]:
    results = product.races(load, options, SPARSE_CONTENDERS, weigh=False)
    if load.dtype == torch.float32:  # torch.optim's 16-bit steps are too rough to check ours by
        results.append(step.race(load, "lazy Adam", options))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", choices=workloads.SHAPES, default="text")
    parser.add_argument("--rows", type=workloads.positive, help="default: the workload's")
    options = report.parse(parser)
    shape = workloads.SHAPES[options.workload]
    loads = variations(replace(shape, rows=options.rows or shape.rows))
    report.run_races((races(load, options) for load in loads), options)
