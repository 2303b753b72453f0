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
        raise TypeError(f"this gradient must be real floats, but is {gradient.dtype}")
    if gradient.layout != torch.sparse_coo or gradient.sparse_dim() == 0:
        rows = plain(as_matrix(gradient.detach().to_dense()))
        return RowSparse(torch.arange(len(rows), device=rows.device)[None], rows)

    indices, values, count = coo_indices(gradient), coo_values(gradient), gradient.shape[0]
    row_ids = plain(indices[0])
    if indices.shape[0] == 1 and _is_ascending(row_ids, count):  # is_coalesced() may be wrong
        return RowSparse(row_ids[None], plain(as_matrix(values)))
    for axis, size in zip(indices, gradient.shape, strict=False):
        check_indices(axis, size, "gradient row")
    if indices.shape[0] > 1:
        row_ids, slots = row_ids.unique(return_inverse=True)
        rows = values.new_zeros((len(row_ids), *gradient.shape[1:]))
        rows.index_put_((slots, *indices[1:]), values, accumulate=True)
        return RowSparse(row_ids[None], as_matrix(rows))

    check_extent(count, "features")
    offsets = torch.arange(len(row_ids) + 1, device=row_ids.device)
    return sum_by_row_id(offsets, row_ids, as_matrix(values), count, 1.0)


def sum_by_row_id(
    offsets: Tensor, row_ids: Tensor, rows: Tensor, count: int, scale: float
) -> RowSparse:
    """Adds up the rows of each id, as the weight gradient of a one-hot batch.

    A row to which `offsets` gives no id is left out.
    """
    shape = torch.Size((len(rows), count))
    one_hot = trusted_batch(offsets, row_ids, rows.new_ones(len(row_ids)), shape)
    return backend_for(rows).sparse_weight_gradient(one_hot, rows, scale)


def _is_ascending(row_ids: Tensor, count: int) -> bool:
    if row_ids.is_cpu:
        return cpu_module.is_ascending(row_ids, count)
    fenced = torch.cat([row_ids.new_full((1,), -1), row_ids, row_ids.new_full((1,), count)])
    return bool((fenced[1:] > fenced[:-1]).all())
