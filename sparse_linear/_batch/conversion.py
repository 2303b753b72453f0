"""From SciPy's and PyTorch's sparse formats to a SparseBatch.

Their own conversions trust the indices and crash on bad ones, so these do not use them.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import scipy.sparse as sp
import torch
from torch import Tensor

from sparse_linear._batch import traced
from sparse_linear._batch.batch import SparseBatch, batch_of_csr, trusted_batch
from sparse_linear._batch.memory import note_reuse
from sparse_linear._batch.parts import Array, index_vector, signed, values_for
from sparse_linear._core.coordinates import flatten, offsets_of_rows, row_of_each_entry, unflatten
from sparse_linear._core.private import (
    Function,
    coo_indices,
    coo_values,
    is_exporting,
    never_entered_by_compiler,
    not_compiled,
)
from sparse_linear._core.validation import (
    check_extent,
    check_indices,
    check_offset_count,
    check_real,
    check_structure,
    checked_shape,
    refuse_tracing,
)

_WAYS_IN = {
    "anndata": "Pass an AnnData's .X, through sl.data.SparseDataset if it is not in memory.",
    "builtins": "For lists of ids, use sl.multi_hot. For dense data, pass torch.as_tensor(x).",
    "dask": "Take batches from sl.data.SparseDataset(x), or pass x[rows].compute().",
    "pandas": "For a frame of numbers, dense or sparse, pass sl.cat([x]).",
}

Input: TypeAlias = "SparseBatch | Tensor | sp.sparray[Any, Any] | sp.spmatrix[Any]"


def as_batch(x: Input) -> SparseBatch:
    """Checks `x` and returns it as a SparseBatch.

    A CSR input shares its memory with the result. Gradients flow from the result's values to `x`.

    Args:
        x: a SciPy sparse matrix or array, a PyTorch tensor of any layout, or a SparseBatch.

    Example:
        >>> import scipy.sparse
        >>> sl.as_batch(scipy.sparse.eye_array(3, format="csr"))
        SparseBatch(shape=(3, 3), nnz=3, dtype=torch.float64, device='cpu')
    """
    if isinstance(x, SparseBatch):
        return x
    if not torch.compiler.is_compiling():
        return _converted(x)
    if isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested:
        check_real(x)
        return trusted_batch(*traced.of_dense(x), checked_shape(x.shape))
    if is_exporting():
        raise TypeError(
            f"an export cannot convert a {type(x).__name__}. Call sl.as_batch() on it outside the "
            "model, and pass the result in."
        )
    return _converted_outside_the_graph(x)


def _converted(x: Any) -> SparseBatch:
    if (batch := batch_of_csr(x)) is not None:
        return batch
    if isinstance(x, Tensor):
        return without_boolean_repeats(_from_torch(x))
    if sp.issparse(x):
        return without_boolean_repeats(_from_scipy(x))
    advice = _WAYS_IN.get(
        type(x).__module__.partition(".")[0], "For dense data, pass torch.as_tensor(x)."
    )
    raise TypeError(
        "expected a SciPy sparse matrix, a tensor or a SparseBatch, but got "
        f"{type(x).__name__}. {advice}"
    )


_converted_outside_the_graph = not_compiled(_converted)


def without_boolean_repeats(x: SparseBatch) -> SparseBatch:
    """To SciPy and PyTorch, an entry that is true twice is true, and not 2."""
    if x.values.dtype is not torch.bool or x.values.is_meta or not x._has_repeats():
        return x
    counts = x.coalesce()
    return counts.with_values(counts.values != 0)


@never_entered_by_compiler
def _from_scipy(x: Any) -> SparseBatch:
    if x.format == "csr":
        return SparseBatch(x.indptr, x.indices, x.data, x.shape)
    shape = checked_shape(x.shape)
    if x.format in ("csc", "bsr"):
        return _from_blocks(x.indptr, x.indices, x.data, shape, by_column=x.format == "csc")
    x = x.tocoo(copy=False)
    return _from_coordinates(x.coords, x.data, shape)


@never_entered_by_compiler
def _from_torch(x: Tensor) -> SparseBatch:
    refuse_tracing("converting a tensor to a SparseBatch")
    if x.is_nested:
        raise TypeError(
            "a nested tensor is not a matrix. If it holds bags of ids, see sl.multi_hot."
        )
    shape = checked_shape(x.shape)
    if x.layout == torch.strided:
        x = signed(x)
        coordinates = x.nonzero(as_tuple=True)
        return _from_coordinates(coordinates, x[coordinates], shape)
    if x.dense_dim() > 0:
        raise TypeError(
            f"every dimension must be sparse, but this tensor has {x.dense_dim()} dense ones. "
            "Call to_sparse() on the original without `sparse_dim` or `dense_dim`."
        )
    if x.layout == torch.sparse_coo:
        return _from_coordinates(coo_indices(x).unbind(), _StoredValues.apply(x), shape)

    by_column = x.layout in (torch.sparse_csc, torch.sparse_bsc)
    offsets = x.ccol_indices() if by_column else x.crow_indices()
    indices = x.row_indices() if by_column else x.col_indices()
    # These are views of a sparse tensor, which torch.compile cannot take.
    offsets, indices, values = offsets.detach(), indices.detach(), x.values()
    values = values.clone() if values.requires_grad else values.detach()
    if len(shape) > 2:
        offsets = _join_offsets(offsets, indices.shape[-1])
        indices, values = indices.flatten(), values.flatten(0, len(shape) - 2)
    if x.layout == torch.sparse_csr:
        note_reuse(offsets, indices, values)  # autograd misses a change to what `x` was made from
        batch = SparseBatch(offsets, indices, values, shape)
    else:
        batch = _from_blocks(offsets, indices, values, shape, by_column=by_column)
    if values.requires_grad:
        _keep_gradients_in_order(x, offsets, indices)
    return batch


def _keep_gradients_in_order(x: Tensor, offsets: Tensor, indices: Tensor) -> None:
    """PyTorch takes a compressed tensor to be sorted, and so gives its values' gradients sorted."""
    lines = row_of_each_entry(offsets, len(indices))  # rows or columns, counted through any stack
    positions = lines * max(x.shape[-2:]) + indices
    if (positions.diff() > 0).all():
        return
    source, is_csc = x.grad_fn, x.layout == torch.sparse_csc
    is_distinct = len(positions.unique()) == len(positions)
    if is_distinct and source is None:  # a leaf's gradient has the leaf's own indices
        return
    is_constructed = source is not None and "SparseCompressedTensor" in source.name()
    if not (is_distinct and is_constructed and (is_csc or x.layout == torch.sparse_csr)):
        raise ValueError(
            f"this {x.layout} tensor needs a gradient but has unsorted or repeated indices, so "
            "PyTorch may give it to the wrong values. Sort them and add up repeats, or build "
            "sl.SparseBatch(offsets, indices, values, shape), which takes any order."
        )
    places, shape = (lines, indices.clone()), x.values().shape

    def in_stored_order(_: Any, of_matrix: Any) -> tuple[Tensor] | None:
        if of_matrix[0] is None:
            return None
        dense = of_matrix[0].to_dense()  # as the constructor's own backward has just done
        return ((dense.mT if is_csc else dense).flatten(0, -2)[places].view(shape),)

    assert source is not None
    source.register_hook(in_stored_order)


def _join_offsets(offsets: Tensor, nnz_each: int) -> Tensor:
    """The offsets of a stack of compressed matrices, as those of one tall matrix."""
    offsets = offsets.flatten(0, -2).long()
    ends = offsets[:, [0, -1]]
    if not torch.equal(ends, ends.new_tensor([0, nnz_each]).expand_as(ends)):
        raise ValueError(f"the offsets of every matrix in a stack must run from 0 to {nnz_each}")
    starts = torch.arange(len(offsets), device=offsets.device) * nnz_each
    return torch.cat([offsets.new_zeros(1), (offsets[:, 1:] + starts[:, None]).flatten()])


def _from_blocks(
    offsets: Any, indices: Any, values: Any, shape: torch.Size, *, by_column: bool
) -> SparseBatch:
    """From blocks compressed by row or by column. CSC is the case of 1 x 1 blocks."""
    height, width = block = values.shape[1:] if values.ndim == 3 else (1, 1)
    if 0 in block or shape[-2] % height or shape[-1] % width:
        raise ValueError(f"blocks of {height} x {width} do not tile a {tuple(shape)} matrix")
    grid = {"row": shape[-2] // height, "column": shape[-1] // width}
    major, minor = ("column", "row") if by_column else ("row", "column")
    kind = "" if block == (1, 1) else "block "

    offsets, _ = index_vector("offsets", offsets)
    indices, _ = index_vector("indices", indices)
    check_extent(len(indices) * height * width, "stored entries")
    check_offset_count(offsets, math.prod(shape[:-2]) * grid[major], kind + major)
    check_structure(offsets, indices, grid[minor], kind + minor)

    lines = row_of_each_entry(offsets, len(indices))
    *matrix, line = unflatten(lines, (*shape[:-2], grid[major]))
    place = {major: line, minor: indices.long()}
    within = torch.arange(height * width, device=indices.device)
    coordinates = [
        *(axis.repeat_interleave(len(within)) for axis in matrix),
        (place["row"][:, None] * height + within // width).flatten(),
        (place["column"][:, None] * width + within % width).flatten(),
    ]
    return _from_coordinates(coordinates, values.reshape(-1), shape)


def _from_coordinates(
    coordinates: Sequence[Array], values: Array, shape: torch.Size
) -> SparseBatch:
    axes = [index_vector("indices", axis)[0] for axis in coordinates]
    names = [*["position"] * len(shape), "row", "column"][-len(shape) :]
    for axis, size, name in zip(axes, shape, names, strict=True):
        values, _ = values_for(axis, values)
        check_indices(axis, size, name)
    assert isinstance(values, Tensor)
    rows, order = flatten(axes[:-1], shape[:-1], like=axes[-1]).sort(stable=True)
    offsets = offsets_of_rows(rows, math.prod(shape[:-1]))
    return trusted_batch(offsets, axes[-1][order], values[order], shape)


class _StoredValues(Function):
    """The values of a COO tensor as they are stored, which PyTorch will not differentiate."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(coo_indices(x))
        ctx.shape = x.shape
        return coo_values(x).clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        # Repeats of an entry have equal gradients, and the matrix's own gradient is one of them.
        (indices,) = ctx.saved_tensors
        positions, order = flatten(list(indices), ctx.shape, like=upstream).sort()
        kept = order[positions.diff(prepend=positions.new_full((1,), -1)) != 0]
        return torch.sparse_coo_tensor(
            indices[:, kept],
            upstream[kept],
            ctx.shape,
            device=upstream.device,
            is_coalesced=True,
            check_invariants=False,
        )
