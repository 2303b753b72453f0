"""Trains for a long time on batches of changing size, and fails if memory keeps growing."""

import argparse
import sys

import numpy as np
import psutil
import scipy.sparse as sp
import torch

import sparse_linear as sl

READINGS, FEATURES = 10, 8000
MOST_GROWTH_MB = 4  # 45 bytes a step, over the default run
SETTINGS = {
    "deferred AdamW": (False, "deferred"),
    "lazy AdamW on COO": (True, "lazy"),
    "dense AdamW": (False, "dense"),
}


def megabytes_in_use() -> float:
    return psutil.Process().memory_info().rss / 1e6


def readings(name: str, steps: int) -> list[float]:
    x = sp.random_array((4096, FEATURES), density=10 / FEATURES, format="csr", dtype="f", rng=0)
    sparse_grad, updates = SETTINGS[name]
    layer, table = (
        sl.SparseLinear(FEATURES, 40, sparse_grad=sparse_grad),
        sl.Embedding(FEATURES, 40),
    )
    optimizer = sl.optim.AdamW([*layer.parameters(), table.weight], updates=updates)
    random, results = np.random.default_rng(0), []
    for _ in range(READINGS):
        for first, size in random.integers((0, 1), (4000, 96), (steps // READINGS, 2)):
            optimizer.zero_grad()
            out = layer(x[first : first + size]) + table(torch.randint(FEATURES, (size,)))
            (out - 1).square().mean().backward()
            optimizer.step()
        results.append(megabytes_in_use())
        print(f"{name}: {results[-1]:.1f} MB", flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps
    if steps < READINGS:
        parser.error(f"--steps must be at least {READINGS}")
    for name in SETTINGS:
        line = readings(name, steps)
        if (growth := line[-1] - min(line)) > MOST_GROWTH_MB:
            sys.exit(f"error: with {name}, memory grew by {growth:.1f} MB from its lowest")


if __name__ == "__main__":
    main()
