"""Measures this processor's limits, and how near SparseLinear comes to them on each workload.

A limit is the best rate that a plain PyTorch or NumPy loop reaches. A workload's least time is that
of its slowest resource: fetching each touched row once from wherever an array of the weight's size
lives, reading a row from the core's cache for each entry, or the multiply-adds.
"""

import argparse
import math
from collections.abc import Callable

import numpy as np
import torch
from harness import measure, report, workloads
from harness.measure import Task
from harness.workloads import Workload
from peers.layers import OURS

from parts import product, step

LINE = 64
CPU = torch.device("cpu")


def best_rate(amount: float, seconds: float, *ways: Callable[[], object]) -> float:
    tasks = {str(i): Task(lambda _, way=way: way(), lambda _: None) for i, way in enumerate(ways)}
    return amount / min(measure.race(tasks, [None], seconds, CPU).values())


def read_rate(size: int, seconds: float) -> float:
    """Bytes a second over an array. A small one is read many times in a call."""
    threads, repeats = torch.get_num_threads(), max((64 << 20) // size, 1)
    array = torch.ones(threads, 1, size // 4 // threads, dtype=torch.int32)
    again = array.expand(-1, repeats, -1)
    ways = (lambda: again.amax(2), lambda: again.view(torch.float32).sum(2))
    return best_rate(array.nbytes * repeats, seconds, *ways)


def rewrite_rate(size: int, seconds: float) -> float:
    """Bytes a second over an array that is read and written back."""
    array = torch.ones(size // 4)
    return best_rate(array.nbytes, seconds, array.neg_)


def multiply_add_rate(seconds: float) -> float:
    size = 1024
    a, b, out = (torch.ones(size, size) for _ in range(3))
    ways = (lambda: np.matmul(a.numpy(), b.numpy(), out.numpy()), lambda: torch.mm(a, b, out=out))
    return best_rate(size**3, seconds, *ways)


def machine_limits(seconds: float) -> dict[str, float]:
    return {
        "core cache, bytes read": read_rate(torch.get_num_threads() * (256 << 10), seconds),
        "shared cache, bytes read": read_rate(8 << 20, seconds),
        "memory, bytes read": read_rate(1 << 30, seconds),
        "memory, bytes rewritten": rewrite_rate(1 << 30, seconds),
        "multiply-adds": multiply_add_rate(seconds),
    }


def touched_bytes(load: Workload) -> int:
    """The cache lines of the weight that a batch needs."""
    row_bytes = load.width * 4
    starts = np.unique(load.batches[0].indices).astype(np.int64) * row_bytes
    within = np.minimum(np.arange(0, row_bytes + LINE, LINE), row_bytes - 1)
    return len(np.unique((starts[:, None] + within) // LINE)) * LINE


def fractions(load: Workload, limits: dict[str, float], options: argparse.Namespace) -> report.Row:
    seconds, nnz, row_bytes = options.seconds, load.describe()["nnz"], load.width * 4
    weight_bytes, touched = max(load.features * row_bytes, 4096), touched_bytes(load)
    batch_bytes = 8 * nnz + load.rows * row_bytes
    in_the_core = {
        "core cache": nnz * math.ceil(row_bytes / LINE) * LINE / limits["core cache, bytes read"],
        "multiply-adds": nnz * load.width / limits["multiply-adds"],
    }
    forward = in_the_core | {"fetching": (touched + batch_bytes) / read_rate(weight_bytes, seconds)}
    # The gradient is a second product, and Adam rewrites the weight and two moments.
    update = 3 * touched / rewrite_rate(3 * weight_bytes, seconds)
    least_step = max(forward.values()) + max(in_the_core.values()) + update

    ours_forward = product.races(load, options, (OURS, "EmbeddingBag"), weigh=False)[0]
    ours_step = step.race(load, "lazy Adam", options)
    return load.describe() | {
        "forward limit": max(forward, key=forward.__getitem__),
        "forward": max(forward.values()) / ours_forward["contenders"][OURS]["seconds"],
        "lazy Adam": least_step / ours_step["contenders"][OURS]["seconds"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser)
    options = report.parse(parser)
    options.device = CPU
    limits = machine_limits(options.seconds)
    rates = ([name, f"{rate / 1e9:.1f}"] for name, rate in limits.items())
    report.print_table([["", "billions a second"], *rates])

    results = [fractions(load, limits, options) for load in workloads.chosen(options)]
    lines = [["", "forward's limit", "forward", "lazy Adam"]]
    for r in results:
        shares = (f"{r[mode]:.0%}" for mode in ("forward", "lazy Adam"))
        lines.append([r["workload"], r["forward limit"], *shares])
    print("\nThe least time over ours")
    report.print_table(lines)
    report.save({"limits": limits, "fractions": results}, options)
    report.print_machine(CPU)
