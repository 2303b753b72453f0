"""Trains for a long time on batches of changing size, and fails if memory keeps growing."""

import argparse
import sys
from dataclasses import replace

import numpy as np
import psutil
import report
import torch
import workloads

import sparse_linear as sl

READINGS = 10
MOST_GROWTH_MB = 4  # 45 bytes a step, over the default run
SETTINGS = {
    "deferred AdamW": (False, "deferred"),
    "lazy AdamW on COO": (True, "lazy"),
    "dense AdamW": (False, "dense"),
}


def megabytes_in_use(device: torch.device) -> float:
    on_device = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    return (psutil.Process().memory_info().rss + on_device) / 1e6


def readings(name: str, options: argparse.Namespace) -> list[float]:
    report.progress(name)
    shape = replace(workloads.SHAPES["text"], rows=4096, features=8000, per_row=10, width=40)
    (x,) = workloads.synthetic("", shape, 1).batches
    sparse_grad, updates = SETTINGS[name]
    layer = sl.SparseLinear(x.shape[1], shape.width, device=options.device, sparse_grad=sparse_grad)
    optimizer = sl.optim.AdamW(layer.parameters(), updates=updates)
    random, results = np.random.default_rng(0), []
    for _ in range(READINGS):
        for first, size in random.integers((0, 1), (4000, 96), (options.steps // READINGS, 2)):
            optimizer.zero_grad()
            (layer(x[first : first + size]) - 1).square().mean().backward()
            optimizer.step()
        results.append(megabytes_in_use(options.device))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=workloads.positive, default=100_000)
    options = report.parse(parser)
    if options.steps < READINGS:
        parser.error(f"--steps must be at least {READINGS}")
    lines = {name: readings(name, options) for name in SETTINGS}
    points = [options.steps // READINGS * (number + 1) for number in range(READINGS)]
    report.save({"sweeps": [report.sweep("memory", "steps", points, "MB", lines)]}, options)
    for name, line in lines.items():
        if (growth := line[-1] - min(line)) > MOST_GROWTH_MB:
            sys.exit(f"error: with {name}, memory grew by {growth:.1f} MB from its lowest")


if __name__ == "__main__":
    main()
