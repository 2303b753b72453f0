"""Times a shuffled epoch of SparseLoader beside hand-written loops, and at ten times the rows."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch
from harness import measure, report, workloads
from harness.measure import Task
from torch import Tensor
from torch.utils.data import DataLoader

import sparse_linear as sl

BATCH = 256
OURS = "SparseLoader"
Epoch = Callable[[], Iterable[tuple]]


def as_csr(x: sp.csr_array) -> Tensor:
    parts = map(torch.from_numpy, (x.indptr, x.indices, x.data))
    return torch.sparse_csr_tensor(*parts, x.shape, check_invariants=False)


def ours(x: sp.csr_array, y: Tensor) -> Epoch:
    return sl.data.SparseLoader(sl.data.SparseDataset(x, y), BATCH, shuffle=True).__iter__


def bare_loop(x: sp.csr_array, y: Tensor) -> Epoch:
    def epoch() -> Iterator[tuple]:
        for rows in torch.randperm(len(y)).split(BATCH):
            yield as_csr(x[rows.numpy()]), y[rows]

    return epoch


def row_by_row(x: sp.csr_array, y: Tensor) -> Epoch:
    class Rows(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return len(y)

        def __getitem__(self, row: int) -> tuple[sp.csr_array, Tensor]:
            return x[row : row + 1], y[row]

    def collate(samples: list[tuple[sp.csr_array, Tensor]]) -> tuple[Tensor, Tensor]:
        rows, labels = zip(*samples, strict=True)
        return as_csr(sp.vstack(rows, format="csr")), torch.stack(labels)

    return DataLoader(Rows(), BATCH, shuffle=True, collate_fn=collate).__iter__


LOADERS = {OURS: ours, "SciPy x[rows] loop": bare_loop, "row-by-row Dataset": row_by_row}


def task_of(name: str, x: sp.csr_array) -> Task:
    epoch = LOADERS[name](x, torch.arange(x.shape[0]))
    return Task(lambda _: sum(1 for _ in epoch()), lambda _: None)


def check(name: str, x: sp.csr_array) -> None:
    seen = []
    for batch, rows in LOADERS[name](x, torch.arange(x.shape[0]))():
        seen += rows.tolist()
        if (sl.as_batch(batch).to_scipy() != x[rows.numpy()]).nnz:
            raise measure.WrongAnswerError(f"{name} gave the wrong rows")
    if not np.array_equal(np.sort(seen), np.arange(x.shape[0])):
        raise measure.WrongAnswerError(f"{name} did not give each row once")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a SciPy .npz or LIBSVM file")
    parser.add_argument("--rows", type=workloads.positive, default=20_000, help="without --data")
    options = report.parse(parser)
    if options.data is None:
        shape = replace(workloads.SHAPES["text"], rows=options.rows)
        x = workloads.synthetic("text", shape, 1).batches[0]
    else:
        x = workloads.read(options.data)

    results, cpu = [], torch.device("cpu")
    for matrix, names in ((x, list(LOADERS)), (sp.vstack([x] * 10, "csr"), list(LOADERS)[:2])):
        rows = matrix.shape[0]
        report.progress(f"{rows:,} rows")
        for name in names:
            check(name, matrix)
        tasks = {name: task_of(name, matrix) for name in names}
        for name, timing in report.timings(
            measure.race_by_round(tasks, [None], options.seconds, cpu), OURS
        ).items():
            peak = measure.peak_bytes(partial(task_of, name, matrix), None, cpu)
            results.append({"loader": name, "rows": rows, "peak_bytes": peak} | timing)

    lines = [["", "rows", "ms an epoch", "ms a batch", "peak MB", report.RATIO_HEADING]]
    for r in results:
        times = (f"{r['seconds'] * 1e3:.1f}", f"{r['seconds'] * 1e3 / -(-r['rows'] // BATCH):.3f}")
        peak = report.megabytes(r["peak_bytes"])
        lines.append([r["loader"], f"{r['rows']:,}", *times, peak, report.ratio_cell(r)])
    report.print_table(lines)
    report.print_machine(cpu)
    report.save({"epochs": results}, options)
