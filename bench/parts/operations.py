"""Times dropout, normalize and the encoders beside plain NumPy, SciPy and scikit-learn."""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
import sklearn.preprocessing
import torch
from harness import measure, report
from harness.measure import Task

import sparse_linear as sl

FEATURES = 100_000
DROPPED = 0.3
NORMS = {"l1": 1, "l2": 2, "max": math.inf}
SIZES = [(256, 100), (1024, 400), (4096, 1500)]
RANDOM = np.random.default_rng(0)


def check_equal(name: str, got: sp.csr_array, want: sp.csr_array) -> None:
    if got.shape != want.shape or (abs(got - want) > 1e-5 * abs(want)).nnz:
        raise measure.WrongAnswerError(f"{name} differs from its peer")
    if not np.isfinite(got.data).all():
        raise measure.WrongAnswerError(f"{name} is not finite")


def check_dropped(x: sp.csr_array, name: str, *results: sp.csr_array) -> None:
    for result in results:
        kept = result.data != 0
        parts = (x.data * kept / (1 - DROPPED), x.indices, x.indptr)
        check_equal(name, result, sp.csr_array(parts, shape=x.shape))
        if abs(1 - kept.mean() - DROPPED) > 3 / math.sqrt(x.nnz):  # over six standard deviations
            raise measure.WrongAnswerError(f"{name} kept {kept.mean():.3f} of the entries")


@dataclass
class Race:
    name: str
    ours: Callable[[], sl.SparseBatch]
    peer: Callable[[], sp.csr_array]
    check: Callable[..., None] = check_equal


def numpy_dropout(x: sp.csr_array) -> sp.csr_array:
    values = x.data * (RANDOM.random(x.nnz, dtype=np.float32) >= DROPPED) / (1 - DROPPED)
    return sp.csr_array((values, x.indices, x.indptr), shape=x.shape)


def sum_and_normalize(x: sp.csr_array, norm: str) -> sp.csr_array:
    """scikit-learn alone would take repeats of a column for different columns."""
    x = x.copy()
    x.sum_duplicates()
    return sklearn.preprocessing.normalize(x, norm, copy=False)


def ones_at(indices: np.ndarray, offsets: np.ndarray) -> sp.csr_array:
    parts = (np.ones(len(indices), np.float32), indices, offsets)
    return sp.csr_array(parts, shape=(len(offsets) - 1, FEATURES))


def of_lists(bags: list[list[int]]) -> sp.csr_array:
    offsets = np.cumsum([0, *map(len, bags)])
    return ones_at(np.fromiter(itertools.chain.from_iterable(bags), np.int64, offsets[-1]), offsets)


def of_array(ids: np.ndarray) -> sp.csr_array:
    """It shares the caller's ids, which SciPy may later sort, and checks none of them."""
    return ones_at(ids.ravel(), np.arange(0, ids.size + 1, ids.size // len(ids)))


def of_checked_copy(ids: np.ndarray) -> sp.csr_array:
    x = of_array(ids.copy())
    x.check_format()
    return x


def of_padded(ids: np.ndarray) -> sp.csr_array:
    kept = ids != -1
    return ones_at(ids[kept], np.append(0, kept.reshape(len(ids), -1).sum(1).cumsum()))


def matrix_of(ids: np.ndarray) -> sp.csr_array:
    offsets = np.arange(0, ids.size + 1, ids.shape[1], dtype=np.int32)
    values = RANDOM.random(ids.size, dtype=np.float32) + 0.5
    return sp.csr_array((values, ids.ravel().astype(np.int32), offsets), (len(ids), FEATURES))


def races(rows: int, length: int) -> Iterator[Race]:
    ids = RANDOM.integers(FEATURES, size=(rows, length))
    ascending = RANDOM.integers(1, FEATURES // length, (rows, length), endpoint=True).cumsum(1) - 1
    x, unsorted = matrix_of(ascending), matrix_of(ids)
    batch = sl.as_batch(x)[:]  # a copy with its own memory, as a loader gives
    for form, given in (("SciPy", x), ("SparseBatch", batch)):
        ours = partial(sl.dropout, given, DROPPED)
        yield Race(f"dropout, {form}", ours, partial(numpy_dropout, x), partial(check_dropped, x))
        for norm, p in NORMS.items():
            peer = partial(sklearn.preprocessing.normalize, x, norm)
            yield Race(f"normalize {norm}, {form}", partial(sl.normalize, given, p), peer)
    peer = partial(sum_and_normalize, unsorted, "l1")
    yield Race("normalize l1, unsorted with repeats", partial(sl.normalize, unsorted, 1), peer)

    padded = np.where(np.arange(length) < RANDOM.integers(length + 1, size=(rows, 1)), ids, -1)
    encodings: list[tuple[str, Any, Any, Any]] = [
        ("lists", sl.multi_hot, ids.tolist(), of_lists),
        ("padded array", sl.multi_hot, padded, of_padded),
        ("array", sl.multi_hot, ids, of_array),
        ("array; peer copies and checks", sl.multi_hot, ids, of_checked_copy),
        ("padded array", sl.one_hot, padded.ravel(), of_padded),
        ("array", sl.one_hot, ids.ravel(), of_array),
        ("array; peer copies and checks", sl.one_hot, ids.ravel(), of_checked_copy),
    ]
    for form, encode, given, peer in encodings:
        name = f"{encode.__name__}, {form}"
        yield Race(name, partial(encode, given, FEATURES), partial(peer, given))


def size(text: str) -> tuple[int, int]:
    rows, length = map(int, text.split("x"))
    if rows < 1 or not 1 <= length <= FEATURES:
        raise ValueError(text)
    return rows, length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=size, nargs="*", help="rows x entries a row, as in 256x100")
    options = report.parse(parser)

    results, cpu = [], torch.device("cpu")
    for rows, length in options.sizes or SIZES:
        report.progress(f"{rows:,} x {length:,}")
        for race in races(rows, length):
            race.check(race.name, race.ours().to_scipy(), race.peer().copy())
            calls = {"ours": race.ours, "peer": race.peer}
            tasks = {
                name: Task(lambda call: call(), lambda _, call=call: call)
                for name, call in calls.items()
            }
            times = measure.race(tasks, [None], options.seconds, cpu)
            about = {"operation": race.name, "rows": rows, "length": length}
            results.append(about | times | {"ratio": times["peer"] / times["ours"]})

    lines = [["", "Entries", "Ours, ms", report.RATIO_HEADING]]
    for r in results:
        times = (f"{r['ours'] * 1e3:.3f}", f"{r['ratio']:.2f}")
        lines.append([r["operation"], f"{r['rows']:,}x{r['length']:,}", *times])
    report.print_table(lines)
    report.print_machine(cpu)
    report.save({"operations": results}, options)
