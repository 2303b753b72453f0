"""The documents that the text classifier and the recommender learn from."""

import sysconfig
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch
from data_files import DataError, read_matrix, reading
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
    labels: np.ndarray  # 0, 1, 2, ...
    train: np.ndarray  # row numbers
    test: np.ndarray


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
    return Corpus(sp.csr_array(counts), np.array(labels), *_random_split(len(labels)))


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
    if labels is None:
        raise DataError(f"{data} has no labels. Give an .npy file of them with --labels.")
    if labels.shape not in ((rows,), (rows, 1)):
        raise DataError(f"{data} has {rows} rows, but the labels have shape {labels.shape}")
    if labels.dtype.kind == "f" and not np.array_equal(labels, labels.round()):
        raise DataError("labels must name classes, but some are fractions or NaN")
    classes, labels = np.unique(labels.ravel(), return_inverse=True)
    if len(classes) < 2:
        raise DataError(f"every row of {data} has the same label; there is nothing to learn")
    split = _random_split(rows) if split_path is None else _read_split(split_path, rows)
    return Corpus(counts, labels, *split)


def halves(x: sl.SparseBatch) -> tuple[sl.SparseBatch, sl.SparseBatch]:
    """Gives each stored entry to one of two matrices, at random."""
    is_first = torch.rand(x.nnz) < 0.5

    def part(is_kept: torch.Tensor) -> sl.SparseBatch:
        kept_before = torch.nn.functional.pad(is_kept.cumsum(0), (1, 0))
        return sl.SparseBatch(
            kept_before[x.offsets], x.indices[is_kept], x.values[is_kept], x.shape
        )

    return part(is_first), part(~is_first)


def _random_split(rows: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.random.default_rng(0).permutation(rows)
    held_out = max(rows // 5, 1)
    return order[held_out:], order[:held_out]


def _read_split(path: Path, rows: int) -> tuple[np.ndarray, np.ndarray]:
    with reading(path, "an .npz of `train` and `test` row numbers"), np.load(path) as split:
        train, test = (np.arange(rows)[split[part]].ravel() for part in ("train", "test"))
    if len(train) == 0 or len(test) == 0 or np.intersect1d(train, test).size:
        raise DataError(f"`train` and `test` in {path} must each have rows, and share none")
    return train, test
