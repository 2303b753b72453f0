"""Scaling rows to unit norm."""

import math

import torch
from torch import Tensor

from sparse_linear._batch import traced
from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.host import is_readable
from sparse_linear._batch.memory import plain
from sparse_linear._batch.parts import owned
from sparse_linear._batch.runtime import Runtime, is_for
from sparse_linear._core.coordinates import add_up, row_of_each_entry
from sparse_linear._core.native import HAS_KERNELS, cpu_module


def normalized(x: SparseBatch, p: float) -> SparseBatch:
    if torch.compiler.is_compiling():
        return _normalized_in_graph(x._checked_if_exported(), p)
    x, dtype = x._without_spare_room(), x.dtype
    # PyTorch adds one term at a time, so in float32 a long row would lose digits.
    wide = torch.float32 if x.values.is_mps else torch.float64
    x = x if x._is_coalesced() else x.to(wide).coalesce()
    needs_gradient = torch.is_grad_enabled() and x.values.requires_grad
    if HAS_KERNELS and is_readable(x.values) and not needs_gradient and not isinstance(p, Tensor):
        values = plain(x.values).to(torch.promote_types(x.dtype, torch.float32))
        scaled = torch.empty_like(values)
        cpu_module.unit_rows(x.offsets, x.indices, values, scaled, p)
    else:
        scaled = _unit_rows(x.to(wide), p)
    return trusted_batch(owned(x.offsets), owned(x.indices), scaled.to(dtype), x.shape)


def _normalized_in_graph(x: SparseBatch, p: float) -> SparseBatch:
    lacks_float64 = x.values.is_mps or is_for(Runtime.MLIR)
    wide = x.values.to(torch.float32 if lacks_float64 else torch.float64)
    summed = trusted_batch(*traced.coalesced(x.offsets, x.indices, wide, x.shape[-1]), x.shape)
    scaled = _unit_rows(summed, p).to(x.dtype)
    return trusted_batch(summed.offsets, summed.indices, scaled, x.shape)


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
