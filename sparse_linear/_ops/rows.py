"""Between a COO gradient and its rows, which are checked, sorted and distinct."""

import math

import torch
from torch import Tensor

from sparse_linear._core import streams
from sparse_linear._core.arguments import WEIGHT_TYPES, Factors, Rows, RowSparse
from sparse_linear._core.kernels import kernels_for
from sparse_linear._core.private import coo_indices, coo_values
from sparse_linear._core.reference import Kernels
from sparse_linear._core.validation import check_extent, check_indices


def as_matrix(tensor: Tensor) -> Tensor:
    """The first dimension by all the others."""
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:1]), math.prod(tensor.shape[1:]))


def as_gradient(rows: RowSparse, shape: tuple[int, ...]) -> Tensor:
    row_ids, values = rows
    if values.dim() != len(shape):
        values = values.view(len(values), *shape[1:])
    return torch.sparse_coo_tensor(
        row_ids, values, shape, device=values.device, is_coalesced=True, check_invariants=False
    )


def as_factors(row_ids: Tensor, rows: Tensor) -> Factors:
    """Rows are the weight gradient of a one-hot batch, so their ids may repeat."""
    offsets = torch.arange(len(rows) + 1, device=rows.device)
    return Factors(offsets, row_ids, rows.new_ones(len(rows)), rows)


def rows_of(gradient: Tensor, kernels: Kernels | None = None) -> Rows:
    """Shares the gradient's memory if it is already in this form. Raises if it is malformed."""
    if gradient.dtype not in WEIGHT_TYPES:
        raise TypeError(f"this gradient must be real floats, but is {gradient.dtype}")
    if gradient.layout != torch.sparse_coo or gradient.sparse_dim() == 0:
        values = as_matrix(gradient.detach().to_dense()).resolve_neg().contiguous()
        return RowSparse(torch.arange(len(values), device=values.device)[None], values)
    indices, values, count = coo_indices(gradient), coo_values(gradient), gradient.shape[0]
    if indices.shape[0] > 1:
        return _rows_of_elements(indices, values, gradient.shape)
    values = (values if values.ndim == 2 else as_matrix(values)).resolve_neg().contiguous()
    kernels, rows = kernels or kernels_for(values), RowSparse(indices.contiguous(), values)
    is_captured = kernels.has_streams and streams.is_capturing()
    if not is_captured:  # the checks wait
        if kernels.is_ascending(rows.row_ids, count):  # is_coalesced() may be wrong
            return rows
        check_indices(indices[0], count, "gradient row")
    check_extent(count, "features")
    add_up = kernels.touched_rows if is_captured else kernels.sparse_weight_gradient
    return add_up(as_factors(rows.row_ids[0], values).batch(count), values, 1.0)


def _rows_of_elements(indices: Tensor, values: Tensor, shape: torch.Size) -> RowSparse:
    """For a gradient with several sparse dimensions."""
    for axis, size in zip(indices, shape, strict=False):
        check_indices(axis, size, "gradient row")
    row_ids, slots = indices[0].unique(return_inverse=True)
    rows = values.new_zeros((len(row_ids), *shape[1:]))
    rows.index_put_((slots, *indices[1:]), values, accumulate=True)
    return RowSparse(row_ids[None], as_matrix(rows))
