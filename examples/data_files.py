"""Reads a sparse matrix, with its labels if it has any, from a LIBSVM or .npz file."""

import bz2
import gzip
import io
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


def read_matrix(path: Path) -> tuple[sp.csr_array, np.ndarray | None]:
    """An .npz is one from `scipy.sparse.save_npz`; it may also hold `labels` or `y`."""
    is_npz = path.suffix.lower() == ".npz"
    with reading(path, "a SciPy sparse matrix" if is_npz else "LIBSVM text"):
        x, labels = _read_npz(path) if is_npz else _read_libsvm(path)
        x = sl.as_batch(x).to_scipy().astype(np.float32)  # SciPy itself crashes on a bad index
    if x.ndim != 2 or x.nnz == 0:
        raise DataError(f"{path} must hold a matrix with entries, but has {x.nnz} in {x.shape}")
    if not np.isfinite(x.data).all():
        raise DataError(f"{path} has values that are NaN, infinite or too large for float32")
    return x, labels


def _read_npz(path: Path) -> tuple[sp.sparray, np.ndarray | None]:
    with zipfile.ZipFile(path), np.load(path) as arrays:
        labels = next((arrays[key] for key in ("labels", "y") if key in arrays), None)
    return sp.load_npz(path), labels


def _read_libsvm(path: Path) -> tuple[sp.spmatrix, np.ndarray]:
    opener = {".gz": gzip.open, ".bz2": bz2.open}.get(path.suffix.lower(), open)
    with opener(path, "rt", encoding="utf-8-sig") as file:
        return load_svmlight_file(io.BytesIO(file.read().encode()))
