"""Index arithmetic between compressed rows and coordinates, on any device."""

import math

import torch
from torch import Tensor

from sparse_linear._core.private import is_exporting


def row_of_each_entry(offsets: Tensor, nnz: int) -> Tensor:
    """Counts the row boundaries up to each entry. Nothing here waits for the device."""
    ends = offsets[1:].long().clamp(0, nnz)
    boundaries = ends.new_zeros(nnz + 1).scatter_add(0, ends, torch.ones_like(ends))
    return boundaries.cumsum(0)[:nnz]


def is_stored(offsets: Tensor, nnz: int) -> Tensor:
    """Whether each entry lies in a row, and not in the spare room after the last."""
    return torch.arange(nnz, device=offsets.device) < offsets[-1:]


def offsets_of_rows(sorted_rows: Tensor, count: int) -> Tensor:
    return torch.searchsorted(sorted_rows, torch.arange(count + 1, device=sorted_rows.device))


def offsets_of_lengths(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def every_entry(dense: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets, indices and values of a dense tensor, with its zeros."""
    *leading, features = dense.shape
    offsets = torch.arange(math.prod(leading) + 1, device=dense.device) * features
    indices = torch.arange(dense.numel(), device=dense.device) % max(features, 1)
    return offsets, indices, dense.flatten()


def flatten(coordinates: list[Tensor], sizes: tuple[int, ...], like: Tensor) -> Tensor:
    """Row-major positions of coordinates. With none, as many zeros as `like` has elements."""
    positions = torch.zeros_like(like, dtype=torch.int64)
    for coordinate, size in zip(coordinates, sizes, strict=True):
        positions = positions * size + coordinate
    return positions


def unflatten(positions: Tensor, sizes: tuple[int, ...]) -> list[Tensor]:
    coordinates = []
    for size in reversed(sizes):
        coordinates.append(positions % max(size, 1))
        positions = positions // max(size, 1)
    return coordinates[::-1]


def add_up(terms: Tensor, slots: Tensor, count: int) -> Tensor:
    """Sums the terms of each slot, with the same bits on every run."""
    if terms.dim() == 1 and is_exporting():  # ONNX Runtime's index_add loses repeats
        return terms.new_zeros(count).scatter_add(0, slots, terms)
    sums = terms.new_zeros((count, *terms.shape[1:]))
    # Each of these adds in a fixed order on the one device, and with atomics on the other.
    if terms.is_cuda:
        return sums.index_put((slots,), terms, accumulate=True)
    return sums.index_add(0, slots, terms)
