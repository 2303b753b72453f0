"""The logits a tile at a time, so that memory does not grow with rows x classes."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from sparse_linear._batch import SparseBatch

# On a CPU a tile should stay in the cache. Elsewhere it should be worth a launch.
_CPU_TILE, _OTHER_TILE = 1 << 18, 1 << 25
_CPU_ROWS, _OTHER_ROWS = 1 << 9, 1 << 12


class Tile(NamedTuple):
    rows: slice
    classes: slice
    entries: Tensor  # the numbers of the batch's stored entries that lie in it
    places: tuple[Tensor, Tensor]  # their rows and columns within it


class Tiling:
    """Covers a matrix with tiles, and finds the stored entries of each."""

    def __init__(self, x: SparseBatch, least_width: int = 1) -> None:
        self.nnz, (count, classes) = x.nnz, x.shape
        size, most_rows = (_CPU_TILE, _CPU_ROWS) if x.values.is_cpu else (_OTHER_TILE, _OTHER_ROWS)
        self._height = max(min(count, max(most_rows, size // max(classes, 1))), 1)
        self._width = max(size // self._height, least_width)
        # An empty matrix has one empty tile, so that its results stay in autograd's graph.
        self._down = max(-(-count // self._height), 1)
        self._across = max(-(-classes // self._width), 1)
        rows, columns = x._rows(), x.indices.long()
        tiles = rows // self._height * self._across + columns // self._width
        order = tiles.argsort(stable=True)
        sizes = tiles.bincount(minlength=self._down * self._across).tolist()
        parts = (order, rows[order] % self._height, columns[order] % self._width)
        self._parts = list(zip(*(part.split(sizes) for part in parts), strict=True))

    def bands(self) -> Iterator[list[Tile]]:
        """The tiles of each band of rows, from left to right."""
        for down in range(self._down):
            yield [self._tile(down, across) for across in range(self._across)]

    def _tile(self, down: int, across: int) -> Tile:
        entries, rows, columns = self._parts[down * self._across + across]
        top, left = down * self._height, across * self._width
        return Tile(
            slice(top, top + self._height),
            slice(left, left + self._width),
            entries,
            (rows, columns),
        )


def logits_of(
    tile: Tile, h: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """As a dense layer would compute them in `dtype`, but returned in at least float32."""
    of_classes = None if bias is None else bias[tile.classes].to(dtype)
    return widened(linear(h[tile.rows].to(dtype), weight[tile.classes].to(dtype), of_classes))


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
