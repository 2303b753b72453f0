"""One class for each kind of array that a dataset takes rows from."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.conversion import as_batch, without_boolean_repeats
from sparse_linear._batch.dense import as_numbers, as_tensor
from sparse_linear._batch.frames import is_sparse_frame, matrix_of
from sparse_linear._batch.gather import gather_rows
from sparse_linear._batch.memory import from_numpy, is_shareable
from sparse_linear._batch.operations import cat
from sparse_linear._batch.parts import check_one_value_each
from sparse_linear._core.validation import (
    check_extent,
    check_offset_count,
    check_offsets,
    check_structure,
)
from sparse_linear.data._shared_array import SharedArray

# Each has a `shape`, and its `take` gives a copy of the given rows, which are in range.
Source: TypeAlias = "DenseRows | BatchRows | CsrRows | StoredRows | ChunkedRows"


def source_of(array: Any, name: str) -> Source:
    if isinstance(array, getattr(sys.modules.get("dask.array"), "Array", ())):
        return ChunkedRows(array, name)
    if type(array).__module__.partition(".")[0] in ("anndata", "h5py"):
        if hasattr(array, "X"):
            raise TypeError(f"{name} is an AnnData; pass its .X")
        if not isinstance(array, np.ndarray) and not sp.issparse(array):
            return StoredRows(array, name)
    if is_sparse_frame(array):
        array = matrix_of(array, name)
    if isinstance(array, sp.csr_array | sp.csr_matrix) and array.ndim == 2:
        return CsrRows(array, name)
    is_sparse_tensor = isinstance(array, Tensor) and array.layout != torch.strided
    if is_sparse_tensor or isinstance(array, SparseBatch) or sp.issparse(array):
        if len(array.shape) < 2:
            raise ValueError(f"{name} must have rows and features, but has shape {array.shape}")
        return BatchRows(as_batch(array))
    return DenseRows(array, name)


class DenseRows:
    def __init__(self, array: Any, name: str) -> None:
        numbers = array if isinstance(array, Tensor) else as_numbers(array, name)
        self.array = SharedArray(as_tensor(numbers, name), numbers)
        self.shape: tuple[int, ...] = tuple(numbers.shape)
        if not self.shape:
            raise ValueError(f"{name} must have rows, but is a single number")

    def take(self, rows: Tensor) -> Tensor:
        return self.array.tensor[rows]


class BatchRows:
    def __init__(self, batch: SparseBatch) -> None:
        self.batch = batch
        self.shape: tuple[int, ...] = tuple(batch.shape)

    def take(self, rows: Tensor) -> SparseBatch:
        taken: SparseBatch = self.batch[rows]
        return taken


class CsrRows:
    """A SciPy CSR matrix of any size. Rows are checked as they are taken, and not read before."""

    def __init__(self, matrix: Any, name: str) -> None:
        self.shape: tuple[int, ...] = matrix.shape
        check_extent(matrix.shape[1], "features")
        arrays = [matrix.indptr, matrix.indices, as_numbers(matrix.data, name)]
        is_usual = all(a.dtype in (np.int32, np.int64) for a in arrays[:2])
        if not (is_usual and all(map(is_shareable, arrays))):  # copy all, as SciPy may sort them
            arrays = [arrays[0].astype(np.int64), arrays[1].astype(np.int64), arrays[2].copy()]
        self.arrays = [SharedArray(from_numpy(array), array) for array in arrays]
        offsets, indices, values = (array.tensor for array in self.arrays)
        check_offset_count(offsets, matrix.shape[0])
        check_offsets(offsets[[0, -1]], len(indices))
        check_one_value_each(indices, values)

    def take(self, rows: Tensor) -> SparseBatch:
        offsets, indices, values = (array.tensor for array in self.arrays)
        offsets, indices, values = gather_rows(offsets, indices, values, rows)
        check_structure(offsets, indices, self.shape[1])
        shape = torch.Size((rows.shape[0], self.shape[1]))
        return without_boolean_repeats(trusted_batch(offsets, indices, values, shape))


class StoredRows:
    """AnnData's backed `.X`, or an HDF5 dataset. Each process opens the file for itself."""

    def __init__(self, array: Any, name: str) -> None:
        if getattr(array, "format", "csr") != "csr":
            raise ValueError(f"{name} is stored by columns. Save it again after .tocsr().")
        self.shape: tuple[int, ...] = tuple(array.shape)
        self.is_sparse = hasattr(array, "group")
        stored = array.group if self.is_sparse else array
        if not hasattr(stored, "file"):
            raise TypeError(f"{name} must be in memory or in an HDF5 file, but is {array!r}")
        self.path, self.key = Path(stored.file.filename).absolute(), stored.name
        self.opened: tuple[int, Any] = (os.getpid(), array)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"opened": (-1, None)}

    def take(self, rows: Tensor) -> Tensor | SparseBatch:
        if self.opened[0] != os.getpid():
            array = importlib.import_module("h5py").File(self.path, "r")[self.key]
            if self.is_sparse:
                array = importlib.import_module("anndata.io").sparse_dataset(array)
            self.opened = (os.getpid(), array)
        distinct, order = rows.unique(return_inverse=True)  # HDF5 reads only in ascending order
        read = self.opened[1][distinct.numpy()]
        return (as_batch(read) if self.is_sparse else as_tensor(read, self.key))[order]


class ChunkedRows:
    """A Dask array. It computes only the chunks that hold the rows, one band of rows at a time."""

    def __init__(self, array: Any, name: str) -> None:
        if array.ndim == 0:
            raise ValueError(f"{name} must have rows, but is a single number")
        if np.isnan(array.shape).any():
            raise ValueError(f"{name} has chunks of unknown size. Call its compute_chunk_sizes().")
        if array.numblocks[0] == 1 and array.npartitions > 1:
            raise ValueError(
                f"{name} is chunked by columns, so each batch would compute all of it. Save it "
                "again by rows (as CSR, if it is sparse), or pass its .compute() if that fits."
            )
        self.array, self.name = array, name
        self.shape: tuple[int, ...] = tuple(map(int, array.shape))
        self.starts = torch.from_numpy(np.cumsum([0, *array.chunks[0][:-1]]))
        self.latest: tuple[int, list[Source]] = (-1, [])  # rows taken in order use it again

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"latest": (-1, [])}

    def take(self, rows: Tensor) -> Tensor | SparseBatch:
        if len(rows) == 0:
            return self._take_from(0, rows)
        bands, order = (torch.searchsorted(self.starts, rows.contiguous(), right=True) - 1).sort()
        distinct, counts = bands.unique_consecutive(return_counts=True)
        groups = (rows[order] - self.starts[bands]).split(counts.tolist())
        parts = list(map(self._take_from, distinct.tolist(), groups))
        return _joined(parts, dim=0)[order.argsort()]

    def _take_from(self, band: int, rows: Tensor) -> Tensor | SparseBatch:
        latest = self.latest  # another thread may replace it
        if latest[0] != band:
            latest = self.latest = (-1, [])  # frees that band before the next one is read
            latest = self.latest = (band, self._compute(band))
        return _joined([source.take(rows) for source in latest[1]], dim=1)

    def _compute(self, band: int) -> list[Source]:
        # Dask's threads do not survive the fork that makes a loader's worker.
        options = {} if get_worker_info() is None else {"scheduler": "synchronous"}
        blocks = self.array.blocks
        sources = []
        # Chunks side by side are joined here, as Dask cannot join every sparse format.
        for lazy in blocks[band].blocks.ravel() if self.array.ndim == 2 else [blocks[band]]:
            chunk = lazy.compute(**options)
            if chunk.shape != lazy.shape:
                raise ValueError(
                    f"a chunk of {self.name} has shape {chunk.shape}, but Dask expected "
                    f"{lazy.shape}. Call the array's compute_chunk_sizes()."
                )
            if hasattr(chunk, "to_scipy_sparse"):  # from the `sparse` package
                chunk = chunk.to_scipy_sparse()
            sources.append(source_of(chunk, self.name))
        return sources


def _joined(parts: list[Any], dim: int) -> Tensor | SparseBatch:
    if len(parts) == 1:
        return parts[0]  # type: ignore[no-any-return]
    is_dense = all(isinstance(part, Tensor) for part in parts)
    return torch.cat(parts, dim) if is_dense else cat(parts, dim)
