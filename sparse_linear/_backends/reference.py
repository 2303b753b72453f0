"""Every operation in plain PyTorch: the definition of the results, and the fallback.

It runs on any device and under any transform, and needs memory for stored entries x width. It
cannot raise on a bad index without waiting for the device, so that entry's output row is NaN.
"""

import math

import torch
from torch import Tensor

from sparse_linear._batch import SparseBatch
from sparse_linear._coordinates import row_of_each_entry


def forward(
    x: SparseBatch, weight: Tensor, bias: Tensor | None, alpha: float, beta: float
) -> Tensor:
    rows, columns, valid = _entries(x)
    values = torch.where(valid, _widen(x.values), math.nan)
    terms = values[:, None] * _widen(weight.index_select(0, columns))
    out = _add_up(terms, rows, x.offsets.shape[0] - 1).view(*x.shape[:-1], weight.shape[1]) * alpha
    if bias is not None:
        out = out + _widen(bias) * beta
    return out.to(weight.dtype)


def weight_gradient(x: SparseBatch, upstream: Tensor, alpha: float) -> Tensor:
    rows, columns, valid = _entries(x)
    terms = torch.where(valid[:, None], _gradient_terms(x.values, upstream, rows), 0)
    return (_add_up(terms, columns, x.shape[-1]) * alpha).to(upstream.dtype)


def sparse_weight_gradient(x: SparseBatch, upstream: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    rows, columns, valid = _entries(x)
    touched, slots = columns[valid].unique(return_inverse=True)
    terms = _gradient_terms(x.values[valid], upstream, rows[valid])
    return touched, (_add_up(terms, slots, touched.shape[0]) * alpha).to(upstream.dtype)


def values_gradient(x: SparseBatch, upstream: Tensor, weight: Tensor, alpha: float) -> Tensor:
    rows, columns, valid = _entries(x)
    terms = _widen(_as_matrix(upstream).index_select(0, rows)) * _widen(
        weight.index_select(0, columns)
    )
    return torch.where(valid, terms.sum(1) * alpha, math.nan).to(weight.dtype)


def bias_gradient(upstream: Tensor, beta: float) -> Tensor:
    wide = torch.promote_types(upstream.dtype, torch.float32)
    sums = _as_matrix(upstream).sum(0, dtype=wide)
    return (sums if beta == 1 else sums * beta).to(upstream.dtype)


def _entries(x: SparseBatch) -> tuple[Tensor, Tensor, Tensor]:
    """The row and column of each entry, both safe to index with, and whether it was valid."""
    rows = row_of_each_entry(x.offsets, x.nnz).clamp(max=x.offsets.shape[0] - 2)
    valid = (x.indices >= 0) & (x.indices < x.shape[-1])
    return rows, torch.where(valid, x.indices, 0).long(), valid


def _gradient_terms(values: Tensor, upstream: Tensor, rows: Tensor) -> Tensor:
    return _widen(values)[:, None] * _widen(_as_matrix(upstream).index_select(0, rows))


def _add_up(terms: Tensor, slots: Tensor, count: int) -> Tensor:
    sums = terms.new_zeros((count, terms.shape[1]))
    # Each of these adds in a fixed order on the one device, and with atomics on the other.
    if terms.is_cuda:
        return sums.index_put((slots,), terms, accumulate=True)
    return sums.index_add(0, slots, terms)


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
