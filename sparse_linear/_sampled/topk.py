"""The largest logits of each row, a tile at a time."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor

from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.conversion import Input
from sparse_linear._core.private import not_compiled
from sparse_linear._layers.base import Layer
from sparse_linear._ops.autograd import needs_graph
from sparse_linear._sampled.addmm import chosen
from sparse_linear._sampled.operands import Operands, checked_matrix, eager_operands
from sparse_linear._sampled.targets import without_repeats, without_zeros
from sparse_linear._sampled.tiles import Tile, logits_of, tiled


@not_compiled
def topk(layer: Layer, h: Tensor, k: int, exclude: Input | None) -> torch.return_types.topk:
    way_out = "Use head(h).topk(k), after masking any classes to exclude."
    operands = eager_operands(layer, h, "this topk", way_out)
    *leading, classes = operands.shape
    k = _checked_count(k, classes)
    if exclude is None:
        excluded = _with_columns(h.new_empty(len(operands.h), 0, dtype=torch.int64), classes)
    else:
        excluded = without_zeros(without_repeats(checked_matrix("exclude", exclude, operands)))

    with torch.no_grad():
        bands = [_largest(band, operands, k) for band in tiled(excluded, 4 * k)]
        values, indices = (torch.cat(parts) for parts in zip(*bands, strict=True))
        if excluded.nnz > 0:
            _replace_excluded(values, indices, excluded)
    if needs_graph(*operands[:3]):
        logits = chosen(operands, _with_columns(indices, classes), None, layer.sparse_grad).logits
        with torch.no_grad():  # summed in another order, they might not be sorted
            logits.copy_(values.flatten())
        values, indices = logits, indices.clone()
    shape = (*leading, k)
    return torch.return_types.topk((values.to(operands.dtype).view(shape), indices.view(shape)))


def _largest(band: list[Tile], operands: Operands, k: int) -> tuple[Tensor, Tensor]:
    best: tuple[Tensor, Tensor] | None = None
    for tile in band:
        logits = logits_of(tile, *operands[:3], operands.dtype)
        logits[tile.places] = -math.inf
        values, indices = logits.topk(min(k, logits.shape[1]))
        indices += tile.classes.start
        if best is not None:
            values, order = torch.cat([best[0], values], 1).topk(k)
            indices = torch.cat([best[1], indices], 1).gather(1, order)
        best = values, indices
    assert best is not None
    return best


def _replace_excluded(values: Tensor, indices: Tensor, excluded: SparseBatch) -> None:
    """An excluded class ties with those whose logit really is -inf, and may have been taken."""
    is_tied = values == -math.inf
    k, classes = values.shape[1], excluded.shape[1]
    for row in is_tied.any(1).nonzero()[:, 0].tolist():
        start, end = excluded.offsets[row : row + 2].tolist()
        barred = excluded.indices[start:end].long()
        if classes - len(barred) < k:
            raise ValueError(
                f"k is {k}, but row {row} has only {classes - len(barred)} classes that are not "
                "excluded. Ask for fewer."
            )
        first = torch.arange(len(barred) + k, device=indices.device)
        free = first[~torch.isin(first, torch.cat([barred, indices[row][~is_tied[row]]]))]
        indices[row][is_tied[row]] = free[: int(is_tied[row].sum())]


def _with_columns(columns: Tensor, classes: int) -> SparseBatch:
    count, each = columns.shape
    offsets = torch.arange(count + 1, device=columns.device) * each
    indices = columns.flatten()
    return trusted_batch(offsets, indices, indices, torch.Size((count, classes)))


def _checked_count(k: Any, classes: int) -> int:
    if isinstance(k, bool) or not hasattr(k, "__index__"):
        raise TypeError(f"k must be an integer, but is {k!r}")
    if not 0 <= (count := operator.index(k)) <= classes:
        raise ValueError(f"k must be from 0 to the number of classes, {classes}, but is {count}")
    return count
