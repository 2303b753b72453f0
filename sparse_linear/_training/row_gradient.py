"""From any sparse gradient to checked, sorted and distinct rows."""

import math

import torch
from torch import Tensor

from sparse_linear import _streams
from sparse_linear._backends.arguments import WEIGHT_TYPES, DenseGradient, Rows, RowSparse
from sparse_linear._batch.batch import trusted_batch
from sparse_linear._batch.memory import plain
from sparse_linear._batch.validation import check_extent, check_indices
from sparse_linear._compat import coo_indices, coo_values
from sparse_linear._native import HAS_KERNELS, cpu_module
from sparse_linear._training.own_gradients import known_rows, touched_rows


def as_matrix(tensor: Tensor) -> Tensor:
    """The first dimension by all the others."""
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:1]), math.prod(tensor.shape[1:]))


def dense_rows(gradient: Tensor) -> DenseGradient:
    _check_type(gradient)
    return DenseGradient(None, plain(as_matrix(gradient.detach().to_dense())))


def rows_of(gradient: Tensor) -> Rows:
    """Shares the gradient's memory if it is already in this form. Raises if it is malformed."""
    if gradient.layout != torch.sparse_coo or gradient.sparse_dim() == 0:
        rows = dense_rows(gradient).values
        return RowSparse(torch.arange(len(rows), device=rows.device)[None], rows)
    _check_type(gradient)
    if (known := known_rows(gradient)) is not None:
        return known._replace(values=plain(as_matrix(known.values)))

    indices, values, count = coo_indices(gradient), coo_values(gradient), gradient.shape[0]
    row_ids = plain(indices[0])
    if indices.shape[0] > 1:
        return _rows_of_elements(indices, values, gradient.shape)
    rows, is_on_gpu = as_matrix(values), _streams.is_on_gpu(gradient)
    if not (is_on_gpu and _streams.is_capturing()):  # the checks wait
        if _is_ascending(row_ids, count) and not (is_on_gpu and _is_all_padding(row_ids, rows)):
            return RowSparse(row_ids[None], plain(rows))  # is_coalesced() may be wrong
        check_indices(row_ids, count, "gradient row")
    if is_on_gpu:
        row_ids = row_ids.masked_fill(_is_padding(row_ids, rows), count)
    check_extent(count, "features")
    offsets = torch.arange(len(row_ids) + 1, device=row_ids.device)
    return sum_by_row_id(offsets, row_ids, rows, count, 1.0)


def _check_type(gradient: Tensor) -> None:
    if gradient.dtype not in WEIGHT_TYPES:
        raise TypeError(f"this gradient must be real floats, but is {gradient.dtype}")


def _rows_of_elements(indices: Tensor, values: Tensor, shape: torch.Size) -> RowSparse:
    """For a gradient with several sparse dimensions."""
    for axis, size in zip(indices, shape, strict=False):
        check_indices(axis, size, "gradient row")
    row_ids, slots = indices[0].unique(return_inverse=True)
    rows = values.new_zeros((len(row_ids), *shape[1:]))
    rows.index_put_((slots, *indices[1:]), values, accumulate=True)
    return RowSparse(row_ids[None], as_matrix(rows))


def _is_padding(row_ids: Tensor, rows: Tensor) -> Tensor:
    """That of an empty batch's PaddedRows, which must not make row 0 count as touched."""
    return (row_ids == 0) & ((rows == 0) & rows.signbit()).all(1)


def _is_all_padding(row_ids: Tensor, rows: Tensor) -> bool:
    return len(row_ids) == 1 and bool(_is_padding(row_ids, rows))


def sum_by_row_id(offsets: Tensor, row_ids: Tensor, rows: Tensor, count: int, scale: float) -> Rows:
    """Adds up the rows of each id, as the weight gradient of a one-hot batch.

    A row to which `offsets` gives no id is left out.
    """
    shape = torch.Size((len(rows), count))
    one_hot = trusted_batch(offsets, row_ids, rows.new_ones(len(row_ids)), shape)
    return touched_rows(one_hot, rows, scale)


def _is_ascending(row_ids: Tensor, count: int) -> bool:
    if HAS_KERNELS and row_ids.is_cpu and not _streams.is_on_gpu(row_ids):
        return cpu_module.is_ascending(row_ids, count)
    fenced = torch.cat([row_ids.new_full((1,), -1), row_ids, row_ids.new_full((1,), count)])
    return bool((fenced[1:] > fenced[:-1]).all())
