"""What the benchmarks run on: synthetic batches with Zipf-distributed columns, or a user's file."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch


@dataclass(frozen=True)
class Shape:
    rows: int
    features: int
    per_row: int
    width: int
    skew: float  # the column of rank r is drawn in proportion to r ** -skew
    ragged: bool = False  # documents vary in length; records with fixed fields do not
    first_row: int = 0  # entries to draw for each batch's first row, if not as for the others


SHAPES = {
    "text10": Shape(256, 100_000, 100, 10, 1.0, ragged=True),
    "text": Shape(1024, 100_000, 100, 128, 1.0, ragged=True),
    "onehot": Shape(4096, 829, 1, 64, 0.5),
    "logistic": Shape(4096, 1_000_000, 39, 1, 1.0),
    "clicks": Shape(4096, 4_000_000, 39, 16, 1.0),
    "cells": Shape(256, 20_000, 1500, 128, 0.7, ragged=True),
    "chess": Shape(4096, 22_528, 30, 512, 0.6),
    "tags": Shape(512, 500_000, 100, 256, 1.0, ragged=True),
    "serve": Shape(1, 100_000, 100, 128, 1.0, ragged=True),
    "atac": Shape(128, 120_000, 2500, 96, 0.5, ragged=True),
    "hashed": Shape(2048, 2**21, 24, 5, 1.1),
    "uniform": Shape(700, 300_000, 60, 40, 0.0, ragged=True),
}


@dataclass(frozen=True)
class Workload:
    name: str
    batches: list[sp.csr_array]  # used in rotation, so that no one batch stays in the cache
    width: int
    dtype: torch.dtype = torch.float32

    @property
    def rows(self) -> int:
        return self.batches[0].shape[0]

    @property
    def features(self) -> int:
        return self.batches[0].shape[1]

    def describe(self) -> dict[str, str | int]:
        nnz = round(np.mean([x.nnz for x in self.batches]))
        sizes = {"rows": self.rows, "features": self.features, "nnz": nnz, "width": self.width}
        return {"workload": self.name, **sizes}


def random_shapes(seed: int, count: int = 8) -> dict[str, Shape]:
    """Sizes are even on a log scale, among those that are sparse and take under a second."""
    random, shapes = np.random.default_rng(seed), {}
    least, most = np.log([16, 2000, 4, 1]), np.log([4096, 2_000_000, 2000, 512])
    while len(shapes) < count:
        rows, features, per_row, width = np.exp(random.uniform(least, most)).astype(int).tolist()
        is_small = features * width < 3e7 and rows * per_row * width < 5e7
        if is_small and 2000 < rows * per_row < 300_000 and 20 * per_row < features:
            name = f"{rows:,}x{features:,}/{per_row}->{width}"
            shapes[name] = Shape(rows, features, per_row, width, skew=random.uniform(0, 1.2))
    return shapes


def synthetic(name: str, shape: Shape, count: int) -> Workload:
    random = np.random.default_rng(0)
    popularity = random.permutation(np.arange(1.0, shape.features + 1) ** -shape.skew)
    lengths = np.full(count * shape.rows, shape.per_row)
    if shape.ragged:
        lengths = np.ceil(random.gamma(2.5, shape.per_row / 2, len(lengths))).astype(int)
    if shape.first_row:
        lengths[:: shape.rows] = shape.first_row
    columns = random.choice(shape.features, lengths.sum(), p=popularity / popularity.sum())
    values = random.uniform(0.1, 1.1, len(columns)).astype(np.float32)
    offsets = np.append(0, lengths.cumsum())
    x = sp.csr_array((values, columns, offsets), shape=(len(lengths), shape.features))
    starts = range(0, len(lengths), shape.rows)
    return Workload(name, [canonical(x[i : i + shape.rows]) for i in starts], shape.width)


def read(path: Path) -> sp.csr_array:
    from data_files import DataError, read_matrix  # needs scikit-learn

    try:
        return canonical(read_matrix(path)[0])
    except DataError as error:
        sys.exit(f"error: {error}")


def corpus(path: Path | None) -> Any:
    """That of examples/text_classifier.py."""
    import text_data  # needs scikit-learn

    try:
        return text_data.load(path)
    except text_data.DataError as error:
        sys.exit(f"error: {error}")


def from_file(path: Path, rows: int, width: int, count: int) -> Workload:
    x = read(path)
    random = np.random.default_rng(0)
    samples = (random.permutation(x.shape[0])[:rows] for _ in range(count))
    return Workload(path.name, [canonical(x[sample]) for sample in samples], width)


def canonical(x: sp.csr_array) -> sp.csr_array:
    """Sorted, without repeats and with int32 indices: the form that suits PyTorch's own kernels."""
    x.sum_duplicates()
    x.indices, x.indptr = x.indices.astype(np.int32), x.indptr.astype(np.int32)
    return x


def with_equal_entries(load: Workload) -> Workload:
    """Drops entries at random until no batch has more than the smallest."""
    random, count = np.random.default_rng(0), min(x.nnz for x in load.batches)

    def thinned(x: sp.csr_array) -> sp.csr_array:
        kept = np.delete(np.arange(x.nnz), random.choice(x.nnz, x.nnz - count, replace=False))
        parts = (x.data[kept], x.indices[kept], kept.searchsorted(x.indptr))
        return canonical(sp.csr_array(parts, shape=x.shape))

    return replace(load, batches=[thinned(x) for x in load.batches])


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _known(name: str) -> str:
    if name not in SHAPES:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(SHAPES)}")
    return name


def add_arguments(parser: argparse.ArgumentParser, batches: int = 16) -> None:
    add = parser.add_argument
    add("workloads", nargs="*", type=_known, help=f"default: all of {', '.join(SHAPES)}")
    add("--random", type=int, metavar="SEED", help="eight shapes drawn at random, in their place")
    add("--data", type=Path, help="draw batches from this SciPy .npz or LIBSVM file")
    add("--rows", type=positive, help="rows in a batch (default: the workload's; 256 for --data)")
    add("--most-entries", type=positive, help="use fewer rows if a batch would have many more")
    add("--width", type=positive, help="outputs (default: the workload's; 128 for --data)")
    add(
        "--batches",
        type=positive,
        default=batches,
        help="how many distinct batches to rotate through",
    )


def chosen(options: argparse.Namespace) -> Iterator[Workload]:
    if options.data is not None:
        yield from_file(options.data, options.rows or 256, options.width or 128, options.batches)
    shapes = SHAPES if options.random is None else random_shapes(options.random)
    for name in options.workloads or ([] if options.data else shapes):
        shape = (SHAPES | shapes)[name]
        rows = options.rows or shape.rows
        if options.most_entries is not None:
            rows = min(rows, max(options.most_entries // shape.per_row, 1))
        shape = replace(shape, rows=rows, width=options.width or shape.width)
        yield synthetic(name, shape, options.batches)
