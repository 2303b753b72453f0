"""From any sparse gradient to checked, sorted and distinct rows."""

import math

import torch
from torch import Tensor

from sparse_linear._backends import backend_for
from sparse_linear._backends.arguments import WEIGHT_TYPES, RowSparse
from sparse_linear._batch.batch import trusted_batch
from sparse_linear._batch.memory import plain
from sparse_linear._batch.validation import check_extent, check_indices
from sparse_linear._compat import coo_indices, coo_values
from sparse_linear._native import cpu_module


def as_matrix(tensor: Tensor) -> Tensor:
    """The first dimension by all the others."""
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:1]), math.prod(tensor.shape[1:]))


def rows_of(gradient: Tensor) -> RowSparse:
    """Shares the gradient's memory if it is already in this form. Raises if it is malformed."""
    if gradient.dtype not in WEIGHT_TYPES:
        raise TypeError(f"a sparse gradient must be real floats, but is {gradient.dtype}")
    if gradient.layout != torch.sparse_coo or gradient.sparse_dim() == 0:
        rows = plain(as_matrix(gradient.detach().to_dense()))
        return RowSparse(torch.arange(len(rows), device=rows.device), rows)

    indices, values, count = coo_indices(gradient), coo_values(gradient), gradient.shape[0]
    columns = plain(indices[0])
    if indices.shape[0] == 1 and _is_ascending(columns, count):  # is_coalesced() may be wrong
        return RowSparse(columns, plain(as_matrix(values)))
    for axis, size in zip(indices, gradient.shape, strict=False):
        check_indices(axis, size, "gradient row")
    if indices.shape[0] > 1:
        columns, slots = columns.unique(return_inverse=True)
        rows = values.new_zeros((len(columns), *gradient.shape[1:]))
        return RowSparse(columns, as_matrix(rows.index_put_((slots, *indices[1:]), values, True)))

    check_extent(count, "features")
    offsets = torch.arange(len(columns) + 1, device=columns.device)
    return sum_by_column(offsets, columns, as_matrix(values), count, 1.0)


def sum_by_column(
    offsets: Tensor, columns: Tensor, rows: Tensor, count: int, scale: float
) -> RowSparse:
    """Adds up the rows of each column, as the weight gradient of a one-hot batch.

    A row to which `offsets` gives no column is left out.
    """
    shape = torch.Size((len(rows), count))
    one_hot = trusted_batch(offsets, columns, rows.new_ones(len(columns)), shape)
    return RowSparse(*backend_for(rows).sparse_weight_gradient(one_hot, rows, scale))


def _is_ascending(columns: Tensor, count: int) -> bool:
    if columns.is_cpu:
        return cpu_module.is_ascending(columns, count)
    fenced = torch.cat([columns.new_full((1,), -1), columns, columns.new_full((1,), count)])
    return bool((fenced[1:] > fenced[:-1]).all())
