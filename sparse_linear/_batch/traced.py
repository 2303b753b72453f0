"""Checking and rearranging a batch's arrays in a graph, where Python cannot see their numbers."""

from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparse_linear._batch.runtime import Runtime, is_for
from sparse_linear._core.coordinates import (
    add_up,
    every_entry,
    offsets_of_lengths,
    row_of_each_entry,
)
from sparse_linear._core.private import is_exporting
from sparse_linear._core.validation import check_structure

assert_in_graph = torch._assert_async  # until a public assertion takes a tensor

Parts: TypeAlias = tuple[Tensor, Tensor, Tensor]  # offsets, indices and values


@torch.library.custom_op("sparse_linear::checked_offsets", mutates_args=())
def checked_offsets(offsets: Tensor, indices: Tensor, values: Tensor, features: int) -> Tensor:
    """A copy, if the batch is well formed. Whatever reads the copy must run after the check."""
    check_structure(offsets.contiguous(), indices.contiguous(), features)
    return offsets.clone()


checked_offsets.register_fake(lambda offsets, *_: torch.empty_like(offsets))


def checked(offsets: Tensor, indices: Tensor, values: Tensor, features: int) -> Parts:
    """The graph raises on a malformed batch. Where it cannot, the bad values become NaN.

    MLIR has no assertions, and a converter that is given the saved program may drop them.
    """
    offsets, indices, nnz = cast(offsets, torch.int64), cast(indices, torch.int64), indices.shape[0]
    if not is_exporting() or is_for(Runtime.ONNX):
        return checked_offsets(offsets, indices, values.detach(), features), indices, values
    columns = indices.clamp(0, max(features - 1, 0))
    are_sound = has_sound_offsets(offsets, nnz)
    values = torch.where((columns == indices) & are_sound, values, torch.nan)
    if not is_for(Runtime.MLIR):
        assert_in_graph(are_sound, "offsets must ascend from 0 to the number of stored entries")
        assert_in_graph((columns == indices).all(), f"each column or id must be in [0, {features})")
    # A compiler may move the assertions, so what follows must be safe without them.
    return torch.where(are_sound, offsets, nnz), columns, values


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Export records even a cast that does nothing, and a saved program then pays for it."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def has_sound_offsets(offsets: Tensor, nnz: int) -> Tensor:
    faults = torch.cat([offsets[1:] < offsets[:-1], offsets[:1] != 0, offsets[-1:] != nnz])
    return faults.sum() == 0


def kept_entries(offsets: Tensor, indices: Tensor, values: Tensor, is_kept: Tensor) -> Parts:
    kept_before = offsets_of_lengths(is_kept.long())
    entries = is_kept.nonzero()[:, 0]
    offsets = kept_before.index_select(0, offsets)
    return offsets, indices.index_select(0, entries), values.index_select(0, entries)


def of_dense(dense: Tensor) -> Parts:
    offsets, indices, values = every_entry(dense)
    return kept_entries(offsets, indices, values, values != 0)


def reordered_rows(offsets: Tensor, indices: Tensor, values: Tensor, order: Tensor) -> Parts:
    """`order` has each row once, so the number of entries is known. Spare room stays last."""
    starts = offsets.index_select(0, order)
    out_offsets = offsets_of_lengths(offsets.index_select(0, order + 1) - starts)
    nnz = indices.shape[0]
    shifts = pad(starts - out_offsets[:-1], (0, 1)).index_select(
        0, row_of_each_entry(out_offsets, nnz)
    )
    entries = shifts + torch.arange(nnz, device=order.device)
    return out_offsets, indices.index_select(0, entries), values.index_select(0, entries)


def coalesced(offsets: Tensor, indices: Tensor, values: Tensor, features: int) -> Parts:
    nnz = indices.shape[0]
    rows = row_of_each_entry(offsets, nnz)
    keys = rows * features + indices
    keys, order = keys.sort() if is_exporting() else keys.sort(stable=True)  # ONNX has only one
    is_first = keys != pad(keys + 1, (1, 0))[:-1] - 1
    slots = is_first.long().cumsum(0) - 1
    sums = add_up(values.index_select(0, order), slots, nnz).index_select(0, slots)
    is_kept = is_first & (rows < offsets.shape[0] - 1)  # and not in the spare room
    return kept_entries(offsets, indices.index_select(0, order), sums, is_kept)
