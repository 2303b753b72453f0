"""Joining, dropping out and normalizing batches. Gradients flow to the values through each."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import scipy.sparse as sp
import torch
from torch import Tensor
from torch.compiler import is_compiling

from sparse_linear._batch import traced
from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.conversion import Input, as_batch
from sparse_linear._batch.dense import as_tensor
from sparse_linear._batch.frames import is_sparse_frame, matrix_of
from sparse_linear._batch.gather import gather_rows
from sparse_linear._batch.masks import dropped
from sparse_linear._batch.memory import is_readable
from sparse_linear._batch.parts import WIDE_UNSIGNED, signed
from sparse_linear._batch.runtime import Runtime, is_for
from sparse_linear._core import streams
from sparse_linear._core.arguments import packed
from sparse_linear._core.coordinates import (
    add_up,
    every_entry,
    is_stored,
    offsets_of_lengths,
    row_of_each_entry,
)
from sparse_linear._core.native import HAS_KERNELS, cpu_module
from sparse_linear._core.private import is_exporting
from sparse_linear._core.validation import check_extent, check_real, checked_dims, checked_shape


def cat(parts: Iterable[Any], dim: int = 0) -> SparseBatch:
    """Joins sparse and dense parts into one SparseBatch, as `torch.cat` joins tensors.

    Args:
        parts: SparseBatches, SciPy matrices, tensors, arrays or pandas frames. Their shapes may
            differ only in `dim`.
        dim: 0 puts their rows one below another, and -1 puts their features side by side.

    Example:
        >>> sl.cat([sl.one_hot([1], 2), torch.tensor([[0.5]])], dim=-1).to_dense()
        tensor([[0.0000, 1.0000, 0.5000]])
    """
    if isinstance(parts, SparseBatch | Tensor) or sp.issparse(parts):
        raise TypeError("cat takes a list of parts, but got a single matrix")
    batches = [_as_part(part, number)._checked_if_exported() for number, part in enumerate(parts)]
    dim = _checked_dim(batches, dim)
    sizes = [x.shape[dim] for x in batches]
    first, is_features = batches[0], dim == len(batches[0].shape) - 1
    shape = checked_shape((*first.shape[:dim], sum(sizes), *first.shape[dim + 1 :]))
    check_extent(sum(x.nnz for x in batches), "stored entries")

    # First the parts go one below another.
    shifts = [sum(sizes[:i]) if is_features else 0 for i in range(len(sizes))]
    if len({x.dtype for x in batches}) > 1:
        batches = [
            x.with_values(signed(x.values)) if x.dtype in WIDE_UNSIGNED else x for x in batches
        ]
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in batches))
    offsets = offsets_of_lengths(torch.cat([x.offsets[1:] - x.offsets[:-1] for x in batches]))
    indices = torch.cat([x.indices.long() + by for x, by in zip(batches, shifts, strict=True)])
    values = torch.cat([x.values.to(dtype) for x in batches])
    if streams.is_on_gpu(values) and not is_exporting():  # spare room moves last, with no wait
        is_spare = torch.cat([~is_stored(x.offsets, x.nnz) for x in batches])
        order = is_spare.byte().argsort(stable=True)
        indices, values = indices.index_select(0, order), values.index_select(0, order)
    if dim == 0 and not is_features:
        return trusted_batch(offsets, indices, values, shape)

    # Then their rows are interleaved, and rows that now lie side by side are merged.
    counts = [x.offsets.shape[0] - 1 for x in batches]
    numbers = [torch.arange(n, device=first.device) + sum(counts[:i]) for i, n in enumerate(counts)]
    grids = [rows.view(*x.shape[:-1], 1) for rows, x in zip(numbers, batches, strict=True)]
    reorder = traced.reordered_rows if is_compiling() else gather_rows
    offsets, indices, values = reorder(offsets, indices, values, torch.cat(grids, dim).flatten())
    offsets = offsets[:: len(batches)].contiguous() if is_features else offsets
    return trusted_batch(offsets, indices, values, shape)


def dropout(x: Input, p: float = 0.5, training: bool = True) -> SparseBatch:
    """Zeroes each stored entry with probability `p`, and scales the rest by `1 / (1 - p)`.

    Args:
        x: a SciPy sparse matrix, a tensor of any layout, or a SparseBatch.
        p: the probability that an entry is dropped.
        training: if false, nothing is dropped or scaled.

    Example:
        >>> x = sl.one_hot(torch.arange(100), 100)
        >>> sl.dropout(x, p=0.5).to_dense().unique()
        tensor([0., 2.])
    """
    return dropped(_as_floats(x), p, training)


def normalize(x: Input, p: float = 2.0) -> SparseBatch:
    """Scales each row to a `p`-norm of one, after adding up repeated columns. Zero rows stay so.

    Args:
        x: a SciPy sparse matrix, a tensor of any layout, or a SparseBatch.
        p: the order of the norm, which is positive and may be infinite.

    Example:
        >>> sl.normalize(sl.multi_hot([[0, 2]], 3), p=1).to_dense()
        tensor([[0.5000, 0.0000, 0.5000]])
    """
    if not p > 0:
        raise ValueError(f"p must be positive, but is {p}")
    x = _as_floats(x)
    dtype = x.dtype
    # PyTorch adds one term at a time, so in float32 a long row would lose digits.
    lacks_float64 = x.values.is_mps or (is_compiling() and is_for(Runtime.MLIR))
    wide = torch.float32 if lacks_float64 else torch.float64
    if is_compiling():
        x = x._checked_if_exported()
        parts = traced.coalesced(x.offsets, x.indices, x.values.to(wide), x.shape[-1])
        x = trusted_batch(*parts, x.shape)
        return trusted_batch(x.offsets, x.indices, _unit_rows(x, p).to(dtype), x.shape)

    x = x._without_spare_room()
    x = x if x._is_coalesced() else x.to(wide).coalesce()
    needs_gradient = torch.is_grad_enabled() and x.values.requires_grad
    if HAS_KERNELS and is_readable(x.values) and not needs_gradient and not isinstance(p, Tensor):
        values = packed(x.values).to(torch.promote_types(x.dtype, torch.float32))
        scaled = torch.empty_like(values)
        cpu_module.unit_rows(x.offsets, x.indices, values, scaled, p)
    else:
        scaled = _unit_rows(x.to(wide), p)
    return x._with_own_values(scaled.to(dtype))


def _unit_rows(x: SparseBatch, p: float) -> Tensor:
    rows, count = row_of_each_entry(x.offsets, x.nnz), x.offsets.shape[0] - 1

    # Dividing by the largest first keeps the powers from overflowing or vanishing. It cancels out
    # of the result, and so needs no gradient, unless it is itself the norm.
    magnitudes = (x.values if p == math.inf else x.values.detach()).abs()
    largest = magnitudes.new_zeros(count).scatter_reduce(0, rows, magnitudes, "amax")
    values = x.values / _for_each_entry(_ones_for_zeros(largest), rows)
    if p == math.inf:
        return values
    if p in (1, 2):
        powers = values.abs() if p == 1 else values * values
    else:  # some derivative of such a power is infinite at zero
        powers = _ones_for_zeros(values).abs() ** p * (values != 0)
    norms = _ones_for_zeros(add_up(powers, rows, count)) ** (1 / p)
    return values / _for_each_entry(norms, rows)


def _for_each_entry(of_rows: Tensor, rows: Tensor) -> Tensor:
    # As in add_up, this picks the gradient that adds in a fixed order on the device.
    return of_rows[rows] if of_rows.is_cuda else of_rows.index_select(0, rows)


def _ones_for_zeros(tensor: Tensor) -> Tensor:
    return tensor.masked_fill(tensor == 0, 1)


def _as_floats(x: Input) -> SparseBatch:
    batch = as_batch(x)
    return batch if batch.dtype.is_floating_point else batch.to(torch.get_default_dtype())


def _as_part(part: Any, number: int) -> SparseBatch:
    if not isinstance(part, SparseBatch | Tensor) and is_sparse_frame(part):
        part = matrix_of(part, f"part {number}")
    if isinstance(part, Tensor) or not (isinstance(part, SparseBatch) or sp.issparse(part)):
        part = as_tensor(part, f"part {number}")
        check_real(part)
        if part.layout == torch.strided and part.requires_grad:  # its zeros need gradients too
            return trusted_batch(*every_entry(part), checked_shape(part.shape))
    return as_batch(part)


def _checked_dim(batches: list[SparseBatch], dim: int) -> int:
    if not batches:
        raise ValueError("cat needs at least one part")
    first = batches[0]
    (dim,) = checked_dims([dim], first.shape)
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
