"""COO gradients on a GPU. We know our own again, since checking one would mean a wait."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_linear._core import streams
from sparse_linear._core.arguments import PaddedRows, Rows, RowSparse
from sparse_linear._core.private import coo_indices, coo_values, version_of
from sparse_linear._core.reference import REFERENCE
from sparse_linear._core.slots import memory_of
from sparse_linear._core.validation import check_indices
from sparse_linear._gpu import accumulation
from sparse_linear._ops.rows import sum_by_row_id


class _Record(NamedTuple):
    placement: tuple[object, ...]
    padded_ids: Tensor | None


# By the storage of the indices, since autograd wraps a gradient's memory in a new tensor. Keeping
# the indices or values themselves would make it copy them.
_records: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Record]" = weakref.WeakKeyDictionary()


def note_gradient(gradient: Tensor, rows: Rows, node: Any) -> None:
    if streams.is_on_gpu(gradient) and type(gradient) is Tensor:
        padded_ids = rows.row_ids if isinstance(rows, PaddedRows) else None
        storage = coo_indices(gradient).untyped_storage()
        _records[storage] = _Record(_placement(gradient), padded_ids)
        if (leaf := getattr(node, "variable", None)) is not None:
            accumulation.before_adding(gradient, leaf)


def record_of(gradient: Tensor) -> _Record | None:
    """For a gradient of ours that has not been changed."""
    if not (_records and type(gradient) is Tensor and version_of(gradient) == 0):
        return None
    record = _records.get(coo_indices(gradient).untyped_storage())
    return record if record is not None and record.placement == _placement(gradient) else None


def _placement(gradient: Tensor) -> tuple[object, ...]:
    parts = (coo_indices(gradient), coo_values(gradient))
    return gradient.shape, *((part.data_ptr(), part.shape, part.stride()) for part in parts)


def distinct_rows(gradient: Tensor, stored: RowSparse) -> Rows:
    (row_ids,), values, count = *stored, gradient.shape[0]
    if (record := record_of(gradient)) is not None:
        if record.padded_ids is not None:
            return PaddedRows(record.padded_ids, values, stored.row_ids)
        if streams.is_capturing():
            raise RuntimeError(accumulation.FROM_BEFORE_THE_CAPTURE)
        return stored
    if not streams.is_capturing():  # the checks wait
        is_sorted = REFERENCE.is_ascending(row_ids, count)
        if is_sorted and not (len(row_ids) == 1 and _is_padding(row_ids, values)):
            return stored
        check_indices(row_ids, count, "gradient row")
    return sum_by_row_id(row_ids.masked_fill(_is_padding(row_ids, values), count), values, count)


def _is_padding(row_ids: Tensor, rows: Tensor) -> Tensor:
    """That of an empty batch's PaddedRows, which must not make row 0 count as touched."""
    return (row_ids == 0) & ((rows == 0) & rows.signbit()).all(1)


def overwrite_if_replayed(weight: Tensor, gradient: Tensor, rows: Rows) -> bool:
    values = coo_values(gradient).data
    if isinstance(rows, PaddedRows):
        if is_ours := record_of(gradient) is not None:
            values.copy_(rows.values)
        return is_ours
    if is_replayed := streams.was_captured(memory_of(weight)) and gradient.sparse_dim() == 1:
        # The first entry of each row takes the row's values, and its repeats become padding.
        ids, order = coo_indices(gradient)[0].sort(stable=True)
        firsts = order[torch.searchsorted(ids, rows.row_ids[0])]
        values.fill_(-0.0).index_copy_(0, firsts, rows.values)
    return is_replayed
