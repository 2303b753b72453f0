"""Indexing a batch as a tensor is indexed: which rows a key names, and which entries stay."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparse_linear._batch.gather import row_numbers
from sparse_linear._core.coordinates import offsets_of_lengths, row_of_each_entry
from sparse_linear._core.validation import check_extent

ALL = slice(None)


def key_for_each_dim(key: Any, shape: torch.Size) -> list[Any]:
    keys = list(key) if isinstance(key, tuple) else [key]
    given = [part for part in keys if part is not Ellipsis]
    if len(given) > len(shape) or len(keys) > len(given) + 1:
        raise IndexError(f"too many indices for a batch of shape {tuple(shape)}")
    if len(given) > 1 and sum(map(_is_array, given)) > 1:
        raise IndexError(
            "only one index can be an array or a mask, since several would pick single elements. "
            "For a block, write x[rows][:, columns]."
        )
    at = next((at for at, part in enumerate(keys) if part is Ellipsis), len(keys))
    return [*given[:at], *[ALL] * (len(shape) - len(given)), *given[at:]]


def takes_all(key: Any) -> bool:
    return isinstance(key, slice) and key == ALL


def _is_array(key: Any) -> bool:
    return (key.dim() if isinstance(key, Tensor) else np.ndim(key)) > 0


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
