"""Reads a sparse matrix, with its labels if it has any, from a LIBSVM or .npz file."""

import bz2
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from sklearn.datasets import load_svmlight_file

import sparse_linear as sl

_READ_ERRORS = (OSError, EOFError, ValueError, LookupError, TypeError, OverflowError)

Labels = np.ndarray | list[tuple[float, ...]]  # a list if any row has several, or none


class DataError(Exception):
    """A file that cannot be used, and why."""


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise DataError(f"cannot read {path} as {kind}: save it as UTF-8 text ({error})") from error
    except (*_READ_ERRORS, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"cannot read {path} as {kind}: {error}") from error


def read_matrix(path: Path) -> tuple[sp.csr_array, Labels | None]:
    """An .npz is one from `scipy.sparse.save_npz`; it may also hold `labels` or `y`."""
    is_npz = path.suffix.lower() == ".npz"
    with reading(path, "a SciPy sparse matrix" if is_npz else "LIBSVM text"):
        x, labels = _read_npz(path) if is_npz else _read_libsvm(path)
        x = sl.as_batch(x).to_scipy().astype(np.float32)  # SciPy itself crashes on a bad index
    x.sum_duplicates()
    x.eliminate_zeros()  # a stored zero is no count, and has no logarithm
    if x.ndim != 2 or x.nnz == 0:
        raise DataError(f"{path} must hold a matrix with entries, but has {x.nnz} in {x.shape}")
    if not np.isfinite(x.data).all():
        raise DataError(f"{path} has values that are NaN, infinite or too large for float32")
    return x, labels


def _read_npz(path: Path) -> tuple[sp.sparray, np.ndarray | None]:
    with zipfile.ZipFile(path), np.load(path) as arrays:
        labels = next((arrays[key] for key in ("labels", "y") if key in arrays), None)
    return sp.load_npz(path), labels


def _read_libsvm(path: Path) -> tuple[sp.spmatrix, Labels]:
    opener = {".gz": gzip.open, ".bz2": bz2.open}.get(path.suffix.lower(), open)
    with opener(path, "rt", encoding="utf-8-sig") as file:
        lines = [(number, line.partition("#")[0].strip()) for number, line in enumerate(file, 1)]
    lines = [(number, line) for number, line in lines if line]
    options = {}
    # The extreme-classification sets start with their numbers of rows, features and labels.
    if lines and (header := re.fullmatch(r"(\d+)\s+(\d+)\s+\d+", lines[0][1])):
        lines, options = lines[1:], {"n_features": int(header[2]), "zero_based": True}
        if len(lines) != int(header[1]):
            raise ValueError(f"its header promises {header[1]} rows, but {len(lines)} follow")
    text = io.BytesIO("\n".join(_in_column_order(*line) for line in lines).encode())
    x, labels = load_svmlight_file(text, multilabel=True, **options)
    return x, np.ravel(labels) if all(len(row) == 1 for row in labels) else labels


def _in_column_order(number: int, line: str) -> str:
    """scikit-learn takes no other order, and its errors name no line."""
    words = [word for word in line.split() if not word.startswith("qid:")]
    labels = [words.pop(0)] if words and ":" not in words[0] else []
    pairs = {}
    for word in words:
        column, colon, _ = word.partition(":")
        if not (colon and column.isdecimal()):
            raise ValueError(f"line {number} has {word[:40]!r} where column:value should be")
        if int(column) in pairs:
            raise ValueError(f"line {number} has column {column} twice. Give it one value.")
        pairs[int(column)] = word
    return " ".join([*labels, *(pairs[column] for column in sorted(pairs))])
