"""Scaling rows to unit norm: in NumPy where that is possible, and otherwise in plain PyTorch."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparse_linear._batch import traced
from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.coordinates import add_up, row_of_each_entry
from sparse_linear._batch.host import array_of, do_columns_ascend, is_readable, new_vector
from sparse_linear._batch.parts import owned
from sparse_linear._batch.runtime import Runtime, is_for, zeros_to_scatter_into
from sparse_linear._batch.validation import check_structure
from sparse_linear._compat import never_entered_by_compiler

_BLOCK_ENTRIES = 2**17  # few enough to stay in the cache from one pass to the next


def normalized(x: SparseBatch, p: float) -> SparseBatch:
    if torch.compiler.is_compiling():
        return _normalized_in_graph(x._checked_if_exported(), p)
    x = x._without_spare_room()
    values = x.values
    is_at_hand = is_readable(x.indices) and x.nnz > 0
    if is_at_hand:
        check_structure(x.offsets, x.indices, x.shape[-1])
    is_coalesced = is_at_hand and do_columns_ascend(x.offsets, x.indices)

    needs_gradient = torch.is_grad_enabled() and values.requires_grad
    if is_at_hand and is_readable(values) and not needs_gradient and not isinstance(p, Tensor):
        wide = values.detach().to(torch.promote_types(values.dtype, torch.float32))
        x = trusted_batch(x.offsets, x.indices, wide, x.shape)
        x = x if is_coalesced else _coalesced_in_numpy(x)
        scaled = _unit_rows_in_numpy(x, float(p))
    else:
        # PyTorch adds one term at a time, so in float32 a long row would lose digits.
        x = x.to(torch.float32 if values.is_mps else torch.float64)
        x = x if is_coalesced else x.coalesce()
        scaled = _unit_rows(x, p)
    return trusted_batch(owned(x.offsets), owned(x.indices), scaled.to(values.dtype), x.shape)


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
    largest = zeros_to_scatter_into(magnitudes, count).scatter_reduce(0, rows, magnitudes, "amax")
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


@never_entered_by_compiler
def _coalesced_in_numpy(x: SparseBatch) -> SparseBatch:
    """If any columns repeat, the values become float64."""
    offsets = array_of(x.offsets).astype(np.int64)
    lengths = np.diff(offsets)
    column_bits, place_bits = x.shape[-1].bit_length(), int(lengths.max()).bit_length()
    if len(lengths).bit_length() + column_bits + place_bits > 63:
        return x.to(torch.float64).coalesce()

    # A key holds an entry's row, column and place in the row: sort is much quicker than argsort.
    starts = offsets[:-1]
    keys = np.left_shift(array_of(x.indices), place_bits, dtype=np.int64)
    keys += np.arange(x.nnz)
    keys += ((np.arange(len(starts)) << (column_bits + place_bits)) - starts).repeat(lengths)
    keys.sort()
    order = keys & ((1 << place_bits) - 1)
    order += starts.repeat(lengths)
    values = array_of(x.values).take(order)
    keys >>= place_bits

    (repeats,) = (keys[1:] == keys[:-1]).nonzero()
    if len(repeats) > 0:
        is_first = np.ones(x.nnz, np.bool_)
        is_first[repeats + 1] = False
        keys, terms, values = keys[is_first], values[repeats + 1], values[is_first].astype(float)
        with np.errstate(all="ignore"):
            np.add.at(values, repeats - np.arange(len(repeats)), terms.astype(float))
        offsets -= repeats.searchsorted(offsets)
    indices = torch.from_numpy(keys) & ((1 << column_bits) - 1)
    return trusted_batch(torch.from_numpy(offsets), indices, torch.from_numpy(values), x.shape)


@never_entered_by_compiler
def _unit_rows_in_numpy(x: SparseBatch, p: float) -> Tensor:
    offsets, values = array_of(x.offsets), array_of(x.values)
    (filled,) = (offsets[1:] > offsets[:-1]).nonzero()  # reduceat cannot take an empty row
    edges = np.append(offsets[filled], len(values))
    cuts = np.unique(edges.searchsorted([*range(0, len(values), _BLOCK_ENTRIES), len(values)]))
    tensor, out = new_vector(len(values), x.dtype)
    with np.errstate(all="ignore"):
        for first, last in itertools.pairwise(cuts.tolist()):
            block = slice(edges[first], edges[last])
            _scale_rows(values[block], edges[first : last + 1] - edges[first], p, out[block])
    return tensor


def _scale_rows(values: NDArray[Any], offsets: NDArray[Any], p: float, out: NDArray[Any]) -> None:
    starts, lengths = offsets[:-1], offsets[1:] - offsets[:-1]
    is_safe = np.zeros(len(starts), np.bool_)
    if p in (1, 2, math.inf):  # other powers lose digits on numbers that are far from one
        norms = _norms(values, starts, p, out)
        # No square that counts toward such a norm has overflowed or vanished.
        is_safe = (norms > np.finfo(values.dtype).tiny ** 0.25) & (norms < math.inf)
    if not is_safe.all():
        largest = _norms(values, starts, math.inf, out)
        largest[is_safe | (largest == 0)] = 1
        values = values / largest.repeat(lengths)
        norms = _norms(values, starts, p, out)
        norms[norms == 0] = 1
    np.divide(values, norms.repeat(lengths), out=out)


def _norms(
    values: NDArray[Any], starts: NDArray[Any], p: float, scratch: NDArray[Any]
) -> NDArray[Any]:
    powers = np.square(values, out=scratch) if p == 2 else np.abs(values, out=scratch)
    if p == math.inf:
        return np.maximum.reduceat(powers, starts)
    if p not in (1, 2):
        powers **= p
    sums = np.add.reduceat(powers, starts)  # in pairs, so a long row loses no digits
    return sums if p == 1 else sums ** (1 / p)
