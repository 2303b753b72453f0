"""The documents that the text classifier and the recommender learn from."""

import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch
from data_files import DataError, Labels, read_matrix, reading
from sklearn.feature_extraction.text import CountVectorizer

import sparse_linear as sl

PACKAGES = (
    *("asyncio", "concurrent", "email", "http", "importlib", "json", "logging"),
    *("multiprocessing", "unittest", "urllib", "wsgiref", "xml"),
)
LINES_IN_A_PASSAGE = 20


@dataclass
class Corpus:
    counts: sp.csr_array
    labels: np.ndarray | sp.csr_array  # 0, 1, 2, ...; or rows x classes, if a row has several
    train: np.ndarray  # row numbers
    test: np.ndarray

    @property
    def classes(self) -> int:
        return self.labels.shape[1] if sp.issparse(self.labels) else int(self.labels.max()) + 1

    @property
    def has_counts(self) -> bool:
        """If not, its values are weights or measurements."""
        values = self.counts.data
        return bool((values > 0).all() and (values % 1 == 0).all())

    def targets(self, rows: np.ndarray, device: torch.device | str) -> torch.Tensor:
        """For `cross_entropy`: each row's class, or an equal share for each of its classes."""
        if not sp.issparse(self.labels):
            return torch.as_tensor(self.labels[rows], dtype=torch.int64, device=device)
        marks = torch.as_tensor(self.labels[rows].toarray(), dtype=torch.float32, device=device)
        return marks / marks.sum(1, keepdim=True)


def load(data: Path | None) -> Corpus:
    return standard_library() if data is None else from_files(data, None, None)


def standard_library() -> Corpus:
    """Passages of Python's own source as words and word pairs, labelled by package."""
    passages, labels = [], []
    for label, package in enumerate(PACKAGES):
        folder = Path(sysconfig.get_path("stdlib"), package)
        for path in sorted(folder.rglob("*.py")):
            if "test" in path.relative_to(folder).parts:
                continue
            lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
            for start in range(0, len(lines), LINES_IN_A_PASSAGE):
                passages.append("\n".join(lines[start : start + LINES_IN_A_PASSAGE]))
                labels.append(label)
    counts = CountVectorizer(ngram_range=(1, 2)).fit_transform(passages)
    return Corpus(sp.csr_array(counts), np.array(labels), *_random_split(np.arange(len(labels))))


def from_files(data: Path, labels_path: Path | None, split_path: Path | None) -> Corpus:
    """`data` may be a folder that holds x.npz, y.npy and, if it likes, split.npz."""
    if data.is_dir():
        labels_path = labels_path or data / "y.npy"
        if split_path is None and (data / "split.npz").exists():
            split_path = data / "split.npz"
        data /= "x.npz"
    counts, labels = read_matrix(data)
    rows = counts.shape[0]
    if labels_path is not None:
        with reading(labels_path, "a NumPy array"):
            labels = np.asarray(np.load(labels_path))
    if labels is None or (isinstance(labels, list) and not any(labels)):
        raise DataError(f"{data} has no labels. Give an .npy file of them with --labels.")
    if isinstance(labels, np.ndarray) and labels.shape not in ((rows,), (rows, 1)):
        raise DataError(f"{data} has {rows} rows, but the labels have shape {labels.shape}")
    marks = _marks(labels)
    if marks.shape[1] < 2:
        raise DataError(f"every row of {data} has the same label; there is nothing to learn")
    sizes = np.diff(marks.indptr)
    if not sizes.all():
        print(f"leaving out the rows that have no label: {(sizes == 0).sum():,}", file=sys.stderr)
    if split_path is None:
        train, test = _random_split(np.flatnonzero(sizes))
    else:
        train, test = (part[sizes[part] > 0] for part in _read_split(split_path, rows))
    if len(train) == 0 or len(test) == 0:
        raise DataError("`train` and `test` must each have rows with labels")
    if sizes.max() > 1:
        return Corpus(counts, marks, train, test)
    return Corpus(counts, np.where(sizes, marks.argmax(1), -1), train, test)


def _marks(labels: Labels) -> sp.csr_array:
    """Rows x classes, with the classes numbered in sorted order."""
    if isinstance(labels, list):
        rows = [sorted(set(row)) for row in labels]
        names, offsets = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    else:
        names, offsets = labels.ravel(), np.arange(len(labels) + 1)
    if names.dtype.kind == "f" and not (np.isfinite(names) & (names == names.round())).all():
        raise DataError("labels must name classes, but some are fractions, infinite or NaN")
    return sp.csr_array((np.ones(len(names)), np.unique(names, return_inverse=True)[1], offsets))


def halves(x: sl.SparseBatch) -> tuple[sl.SparseBatch, sl.SparseBatch]:
    """Gives each stored entry to one of two matrices, at random."""
    is_first = torch.rand(x.nnz) < 0.5

    def part(is_kept: torch.Tensor) -> sl.SparseBatch:
        kept_before = torch.nn.functional.pad(is_kept.cumsum(0), (1, 0))
        return sl.SparseBatch(
            kept_before[x.offsets], x.indices[is_kept], x.values[is_kept], x.shape
        )

    return part(is_first), part(~is_first)


def _random_split(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.random.default_rng(0).permutation(rows)
    held_out = max(len(rows) // 5, 1)
    return order[held_out:], order[:held_out]


def _read_split(path: Path, rows: int) -> tuple[np.ndarray, np.ndarray]:
    with reading(path, "an .npz of `train` and `test` row numbers"), np.load(path) as split:
        train, test = (np.arange(rows)[split[part]].ravel() for part in ("train", "test"))
    if len(train) == 0 or len(test) == 0 or np.intersect1d(train, test).size:
        raise DataError(f"`train` and `test` in {path} must each have rows, and share none")
    return train, test
