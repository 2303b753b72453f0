"""The logits a tile at a time, so that memory does not grow with rows x classes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from sparse_linear._batch import SparseBatch
from sparse_linear._core.reference import widened

# On a CPU a tile should stay in the cache. Elsewhere it should be worth a launch.
_CPU_TILE, _OTHER_TILE = 1 << 18, 1 << 25
_CPU_ROWS, _OTHER_ROWS = 1 << 9, 1 << 12


class Tile(NamedTuple):
    rows: slice
    classes: slice
    entries: Tensor  # the numbers of the batch's stored entries that lie in it
    places: tuple[Tensor, Tensor]  # their rows and columns within it


def tiled(x: SparseBatch, least_width: int = 1) -> list[list[Tile]]:
    """Covers a matrix with bands of rows, each a list of tiles from left to right."""
    count, classes = x.shape
    size, most_rows = (_CPU_TILE, _CPU_ROWS) if x.values.is_cpu else (_OTHER_TILE, _OTHER_ROWS)
    height = max(min(count, max(most_rows, size // max(classes, 1))), 1)
    width = max(size // height, least_width)
    down, across = _slices(count, height), _slices(classes, width)
    rows, columns = x._rows(), x.indices.long()
    tiles = rows // height * len(across) + columns // width
    order = tiles.argsort(stable=True)
    sizes = tiles.bincount(minlength=len(down) * len(across)).tolist()
    entries = iter(order.split(sizes))
    rows, columns = rows[order] % height, columns[order] % width
    places = zip(rows.split(sizes), columns.split(sizes), strict=True)
    return [[Tile(band, part, next(entries), next(places)) for part in across] for band in down]


def _slices(count: int, size: int) -> list[slice]:
    """An empty matrix has one empty tile, so that its results stay in autograd's graph."""
    return [slice(start, start + size) for start in range(0, max(count, 1), size)]


def logits_of(
    tile: Tile, h: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """As a dense layer would compute them in `dtype`, but returned in at least float32."""
    of_classes = None if bias is None else bias[tile.classes].to(dtype)
    return widened(linear(h[tile.rows].to(dtype), weight[tile.classes].to(dtype), of_classes))
