"""Joining, dropping out and normalizing batches. Gradients flow to the values through each."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import scipy.sparse as sp
import torch
from torch import Tensor

from sparse_linear import _streams
from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.conversion import Input, as_batch
from sparse_linear._batch.coordinates import is_stored, offsets_of_lengths
from sparse_linear._batch.dense import as_tensor
from sparse_linear._batch.frames import is_sparse_frame, matrix_of
from sparse_linear._batch.gather import gather_rows
from sparse_linear._batch.masks import dropped
from sparse_linear._batch.norms import normalized
from sparse_linear._batch.parts import WIDE_UNSIGNED, signed
from sparse_linear._batch.validation import check_extent, checked_shape


def cat(parts: Iterable[Any], dim: int = 0) -> SparseBatch:
    """`torch.cat` for sparse and dense parts. `dim=-1` puts their features side by side."""
    if isinstance(parts, SparseBatch | Tensor) or sp.issparse(parts):
        raise TypeError("cat takes a list of parts, but got a single matrix")
    batches = [_as_part(part, number) for number, part in enumerate(parts)]
    dim = _checked_dim(batches, dim)
    sizes = [x.shape[dim] for x in batches]
    first, is_features = batches[0], dim == len(batches[0].shape) - 1
    shape = checked_shape((*first.shape[:dim], sum(sizes), *first.shape[dim + 1 :]))
    check_extent(sum(x.nnz for x in batches), "stored entries")

    # First the parts go one below another.
    shifts = itertools.accumulate(sizes, initial=0) if is_features else itertools.repeat(0)
    if len({x.dtype for x in batches}) > 1:
        batches = [
            x.with_values(signed(x.values)) if x.dtype in WIDE_UNSIGNED else x for x in batches
        ]
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in batches))
    offsets = offsets_of_lengths(torch.cat([x.offsets.diff() for x in batches]))
    indices = torch.cat([x.indices.long() + by for x, by in zip(batches, shifts, strict=False)])
    values = torch.cat([x.values.to(dtype) for x in batches])
    if _streams.is_on_gpu(values):  # any spare room moves to the end, with no wait
        is_spare = torch.cat([~is_stored(x.offsets, x.nnz) for x in batches])
        order = is_spare.byte().argsort(stable=True)
        indices, values = indices.index_select(0, order), values.index_select(0, order)
    if dim == 0 and not is_features:
        return trusted_batch(offsets, indices, values, shape)

    # Then their rows are interleaved, and rows that now lie side by side are merged.
    counts = [len(x.offsets) - 1 for x in batches]
    numbers = torch.arange(sum(counts), device=first.device).split(counts)
    grids = [rows.view(*x.shape[:-1], 1) for rows, x in zip(numbers, batches, strict=True)]
    offsets, indices, values = gather_rows(
        offsets, indices, values, torch.cat(grids, dim).flatten()
    )
    offsets = offsets[:: len(batches)].contiguous() if is_features else offsets
    return trusted_batch(offsets, indices, values, shape)


def dropout(x: Input, p: float = 0.5, training: bool = True) -> SparseBatch:
    """Zeroes each stored entry with probability `p`, and scales the rest by `1 / (1 - p)`."""
    return dropped(_as_floats(x), p, training)


def normalize(x: Input, p: float = 2.0) -> SparseBatch:
    """Scales each row to a `p`-norm of one, after adding up repeated columns. Zero rows stay so."""
    if not p > 0:
        raise ValueError(f"p must be positive, but is {p}")
    return normalized(_as_floats(x)._without_spare_room(), p)


def _as_floats(x: Input) -> SparseBatch:
    batch = as_batch(x)
    return batch if batch.dtype.is_floating_point else batch.to(torch.get_default_dtype())


def _as_part(part: Any, number: int) -> SparseBatch:
    if is_sparse_frame(part):
        part = matrix_of(part, f"part {number}")
    if not isinstance(part, SparseBatch) and not sp.issparse(part):
        part = as_tensor(part, f"part {number}")
        if part.layout == torch.strided and part.requires_grad:  # its zeros need gradients too
            return as_batch(torch.ones_like(part)).with_values(part.flatten())
    return as_batch(part)


def _checked_dim(batches: list[SparseBatch], dim: int) -> int:
    if not batches:
        raise ValueError("cat needs at least one part")
    first = batches[0]
    if not -len(first.shape) <= dim < len(first.shape):
        raise IndexError(f"there is no dim {dim} in parts of shape {tuple(first.shape)}")
    dim %= len(first.shape)
    for number, x in enumerate(batches):
        others = [(*shape[:dim], *shape[dim + 1 :], len(shape)) for shape in (x.shape, first.shape)]
        if others[0] != others[1]:
            raise ValueError(
                f"part {number} has shape {tuple(x.shape)} and part 0 has {tuple(first.shape)}, "
                f"but they may differ only in dim {dim}. A single column needs shape (rows, 1)."
            )
        if x.device != first.device:
            raise ValueError(f"part {number} is on {x.device} but part 0 is on {first.device}")
    return dim
