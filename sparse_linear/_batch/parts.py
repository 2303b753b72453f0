"""Turns the arrays that a caller holds into the tensors of a batch."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.compiler import is_compiling

from sparse_linear._batch.memory import from_numpy, is_borrowed, is_shareable
from sparse_linear._core.arguments import packed
from sparse_linear._core.private import is_jit_tracing
from sparse_linear._core.validation import check_extent, check_real, refuse_tracing

Array = Tensor | ArrayLike

WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # few of PyTorch's operations take them


def compressed(offsets: Array, indices: Array, values: Array) -> tuple[Tensor, Tensor, Tensor]:
    """The arrays of a compressed matrix as tensors that the kernels can read."""
    if isinstance(offsets, Tensor) or isinstance(indices, Tensor):
        refuse_tracing("building a SparseBatch from tensors", is_jit_tracing)
    offsets, offsets_copied = index_vector("offsets", offsets)
    indices, indices_copied = index_vector("indices", indices)
    values, values_copied = values_for(indices, values)
    _check_device("offsets", offsets, indices)
    if offsets_copied or indices_copied or values_copied:
        return owned(offsets), owned(indices), owned(values)
    return offsets, indices, values


def owned(tensor: Tensor) -> Tensor:
    """SciPy sorts a matrix in place, even on `x.sum()`, so share all of its arrays or none."""
    return tensor.clone() if is_compiling() or is_borrowed(tensor) else tensor


def signed(tensor: Tensor) -> Tensor:
    """Wide unsigned integers as int64, or as float64 if one is too large for that."""
    if tensor.dtype not in WIDE_UNSIGNED:
        return tensor
    integers = tensor.long()
    return tensor.double() if tensor.dtype == torch.uint64 and (integers < 0).any() else integers


def index_vector(name: str, array: Array) -> tuple[Tensor, bool]:
    """An int32 or int64 vector, and whether it had to be copied."""
    tensor, copied = _vector(name, array)
    if tensor.dtype in (torch.int32, torch.int64):
        return tensor, copied
    fractional = tensor.is_floating_point() or tensor.is_complex()
    if (fractional or tensor.dtype == torch.bool) and tensor.numel() > 0:  # `[]` reads as floats
        raise TypeError(f"{name} must be integers, but are {tensor.dtype}. Cast them to int64.")
    return tensor.long(), True


def values_for(indices: Tensor, array: Array) -> tuple[Tensor, bool]:
    """One real value for each index, and whether they had to be copied."""
    values, copied = _vector("values", array)
    check_real(values)
    check_one_value_each(indices, values)
    _check_device("values", values, indices)
    return values, copied


def check_one_value_each(indices: Tensor, values: Tensor) -> None:
    if indices.shape != values.shape:
        raise ValueError(
            f"got {len(indices):,} indices and {len(values):,} values; "
            "each stored entry needs one of each"
        )


def _vector(name: str, array: Any) -> tuple[Tensor, bool]:
    if isinstance(array, Tensor):
        if array.layout != torch.strided:
            raise TypeError(f"{name} must be a dense vector, but has layout {array.layout}")
    else:
        if isinstance(array, np.ma.MaskedArray) and array.mask.any():
            raise ValueError(f"some {name} are masked. Drop those entries, or use filled().")
        array = np.asarray(array)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must be real, integer or boolean, but are {array.dtype}")
    if array.ndim != 1:
        raise ValueError(f"{name} must have one dimension, but have shape {tuple(array.shape)}")
    if name == "offsets":
        check_extent(array.shape[0] - 1, "rows")
    else:
        check_extent(array.shape[0], "stored entries")

    if isinstance(array, Tensor):
        tensor = array.contiguous() if is_compiling() else packed(array)
        return tensor, tensor is not array
    return from_numpy(array), not is_shareable(array)


def _check_device(name: str, tensor: Tensor, indices: Tensor) -> None:
    if tensor.device != indices.device:
        raise ValueError(
            f"{name} are on {tensor.device} but indices are on {indices.device}. "
            "Move offsets, indices and values to one device."
        )
