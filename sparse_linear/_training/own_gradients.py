"""Makes sparse gradients, and knows those on a GPU again, where checking one would mean a wait."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_linear import _streams
from sparse_linear._backends import backend_for
from sparse_linear._backends.arguments import PaddedRows, Rows, RowSparse
from sparse_linear._batch import SparseBatch
from sparse_linear._compat import coo_indices, coo_values, version_of
from sparse_linear._training.accumulation import FROM_BEFORE_THE_CAPTURE


class _Record(NamedTuple):
    placement: tuple[object, ...]
    padded_ids: Tensor | None


# By the storage of the indices, since autograd wraps a gradient's memory in a new tensor. Keeping
# the indices or values themselves would make it copy them.
_records: weakref.WeakKeyDictionary[torch.UntypedStorage, _Record] = weakref.WeakKeyDictionary()


def touched_rows(x: SparseBatch, upstream: Tensor, alpha: float) -> Rows:
    """Those of `alpha * x.T @ upstream`. A graph cannot wait for their number, so it pads them."""
    backend = backend_for(upstream, x.values)
    if _streams.is_capturing() and _streams.is_on_gpu(upstream):
        return backend.padded_weight_gradient(x, upstream, alpha)
    return backend.sparse_weight_gradient(x, upstream, alpha)


def as_gradient(rows: Rows, shape: tuple[int, ...]) -> Tensor:
    if rows.values.dim() != len(shape):
        rows = rows._replace(values=rows.values.view(len(rows.values), *shape[1:]))
    gradient = rows.to_coo(shape)
    if _streams.is_on_gpu(gradient) and type(gradient) is Tensor:
        padded_ids = rows.row_ids if isinstance(rows, PaddedRows) else None
        _records[coo_indices(gradient).untyped_storage()] = _Record(
            _placement(gradient), padded_ids
        )
    return gradient


def known_rows(gradient: Tensor) -> Rows | None:
    """Those of a COO gradient that `as_gradient` made on a GPU, unless it has been changed."""
    if not (_records and type(gradient) is Tensor and version_of(gradient) == 0):
        return None
    ids, values = coo_indices(gradient), coo_values(gradient)
    record = _records.get(ids.untyped_storage())
    if record is None or record.placement != _placement(gradient):
        return None
    if record.padded_ids is not None:
        return PaddedRows(record.padded_ids, values, ids)
    if _streams.is_capturing():
        raise RuntimeError(FROM_BEFORE_THE_CAPTURE)
    return RowSparse(ids, values)


def _placement(gradient: Tensor) -> tuple[object, ...]:
    parts = (coo_indices(gradient), coo_values(gradient))
    return gradient.shape, *((part.data_ptr(), part.shape, part.stride()) for part in parts)
