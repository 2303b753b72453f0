"""Indexing a batch as a tensor is indexed: what a key names, and copying those entries."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparse_linear._batch.memory import from_numpy
from sparse_linear._core.arguments import packed
from sparse_linear._core.coordinates import offsets_of_lengths, row_of_each_entry
from sparse_linear._core.native import HAS_KERNELS, cpu_module
from sparse_linear._core.private import is_tracing_by_mode, is_transforming
from sparse_linear._core.validation import check_extent, refuse_tracing

_BAD_OFFSETS = "offsets must ascend within the stored entries, but those of a chosen row do not"


def key_for_each_dim(key: Any, shape: torch.Size) -> list[Any]:
    keys = list(key) if isinstance(key, tuple) else [key]
    given = [part for part in keys if part is not Ellipsis]
    if len(given) > len(shape) or len(keys) > len(given) + 1:
        raise IndexError(f"too many indices for a batch of shape {tuple(shape)}")
    if len(given) > 1 and sum(np.ndim(part) > 0 for part in given) > 1:
        raise IndexError(
            "only one index can be an array or a mask, since several would pick single elements. "
            "For a block, write x[rows][:, columns]."
        )
    at = next((at for at, part in enumerate(keys) if part is Ellipsis), len(keys))
    return [*given[:at], *[slice(None)] * (len(shape) - len(given)), *given[at:]]


def takes_all(key: Any) -> bool:
    return isinstance(key, slice) and key == slice(None)


def row_numbers(key: Any, count: int, axis: str = "row") -> Tensor:
    """The int64 rows that an int, a slice, an index array or a mask selects, in that shape."""
    if isinstance(key, slice):
        chosen = range(count)[key]
        return torch.arange(len(chosen), device="cpu") * chosen.step + chosen.start
    if isinstance(key, tuple | str | bool) or key is None or key is Ellipsis:
        raise TypeError(f"{axis}s are chosen by an int, slice, array or mask, not by {key!r}")
    if not isinstance(key, Tensor):
        array = np.asarray(key)
        if array.dtype.kind not in "biu" and array.size > 0:
            raise TypeError(f"{axis}s must be integers or a mask, but are {array.dtype}")
        key = from_numpy(array)
    else:
        refuse_tracing(f"choosing {axis}s by a tensor")
    if key.dtype == torch.bool:
        if key.shape != (count,):
            raise IndexError(f"a mask for {count:,} {axis}s has shape {tuple(key.shape)}")
        return key.nonzero()[:, 0]  # type: ignore[no-any-return]
    if key.numel() > 0 and (key.is_floating_point() or key.is_complex()):
        raise TypeError(f"{axis}s must be integers or a mask, but are {key.dtype}")
    rows: Tensor = key.long()
    least, greatest = map(operator.index, rows.aminmax()) if rows.numel() else (0, -1)
    if least < -count or greatest >= count:
        absent = greatest if greatest >= count else least
        raise IndexError(f"there is no {axis} {absent} in {count:,}")
    return rows if least >= 0 else rows % count


def chosen_rows(keys: list[Any], sizes: torch.Size) -> Tensor:
    """The flattened rows that keys for the leading dimensions select, in the result's shape."""
    rows = row_numbers(keys[0], sizes[0])
    for key, size in zip(keys[1:], sizes[1:], strict=True):
        within = row_numbers(key, size).to(rows.device)
        rows = rows.view((*rows.shape, *[1] * within.dim())) * size + within
    return rows


def chosen_entries(
    offsets: Tensor, indices: Tensor, key: Any, features: int
) -> tuple[Tensor, Tensor, Tensor, torch.Size]:
    """For a choice of columns: the offsets, the indices, the entry that each was, and its shape."""
    indices = indices.long()
    if isinstance(key, slice):  # by arithmetic, as there may be billions
        span = range(features)[key]
        steps = indices - span.start
        places = steps // span.step
        stays = (places * span.step == steps) & (places >= 0) & (places < len(span))
        entries = stays.nonzero()[:, 0]
        return offsets_of_lengths(stays)[offsets], places[entries], entries, torch.Size([len(span)])

    chosen = row_numbers(key, features, "column").to(indices.device)
    if chosen.dim() > 1:
        raise IndexError(f"columns must be a vector, but have shape {tuple(chosen.shape)}")
    ascending, order = chosen.flatten().sort(stable=True)
    if features <= len(indices):  # a table is quicker than a search for each entry
        edges = offsets_of_lengths(ascending.bincount(minlength=features))
        firsts, ends = edges[:-1].index_select(0, indices), edges[1:].index_select(0, indices)
    else:
        firsts, ends = (torch.searchsorted(ascending, indices, right=end) for end in (False, True))
    starts = offsets_of_lengths(ends - firsts)  # a column may be chosen several times
    check_extent(nnz := int(starts[-1]), "stored entries")
    entries = row_of_each_entry(starts, nnz)
    copies = torch.arange(nnz, device=indices.device) - starts[entries]
    return starts[offsets], order[firsts[entries] + copies], entries, chosen.shape


def gather_rows(
    offsets: Tensor, indices: Tensor, values: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Copies the rows, keeping gradients to the values. The source may pass 2^31 entries."""
    refuse_tracing("choosing or interleaving rows", is_tracing_by_mode)
    check_extent(rows.shape[0], "rows")
    rows = packed(rows if rows.device == offsets.device else rows.to(offsets.device))
    is_plain = values.is_cpu and type(values) is Tensor and not values.requires_grad
    if not (is_plain and HAS_KERNELS) or is_transforming():
        return _gather_with_torch(offsets, indices, values, rows)

    def allocate(nnz: int) -> tuple[Tensor, Tensor]:
        check_extent(nnz, "stored entries")
        return indices.new_empty(nnz), values.new_empty(nnz)

    out_offsets = rows.new_empty(rows.shape[0] + 1)
    try:
        entries = cpu_module.gather_rows(
            offsets, indices, packed(values), rows, out_offsets, allocate
        )
    except cpu_module.MalformedBatch:
        raise ValueError(_BAD_OFFSETS) from None
    return out_offsets, *entries


def _gather_with_torch(
    offsets: Tensor, indices: Tensor, values: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    starts, ends = offsets[rows].long(), offsets[rows + 1].long()
    out_offsets = offsets_of_lengths(ends - starts)
    is_bad = ((starts < 0) | (ends < starts) | (ends > len(indices))).any()
    nnz, bad = torch.stack([out_offsets[-1], is_bad]).tolist()
    if bad:
        raise ValueError(_BAD_OFFSETS)
    check_extent(nnz, "stored entries")
    shifts = (starts - out_offsets[:-1])[row_of_each_entry(out_offsets, nnz)]
    entries = shifts + torch.arange(nnz, device=rows.device)
    return out_offsets, indices[entries], values[entries]
