"""Checks the arguments, and brings them to one type and one device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx import Proxy

from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.conversion import Input, as_batch
from sparse_linear._core import streams
from sparse_linear._core.kernels import traced_kernels
from sparse_linear._core.private import is_exporting, is_tracing
from sparse_linear._core.reference import REFERENCE
from sparse_linear._core.slots import memory_of
from sparse_linear._core.validation import check_extent
from sparse_linear._layers.base import Layer
from sparse_linear._ops.autograd import kept_safe
from sparse_linear._ops.checks import (
    autocast_type,
    check_dense,
    check_weight,
    device_error,
    note_if_traced,
)

_ORDER = "The order is sampled_addmm(bias, h, weight, at)."


class Operands(NamedTuple):
    """Those of `h @ weight.T + bias`, checked and of one type."""

    h: Tensor
    weight: Tensor
    bias: Tensor | None
    shape: torch.Size  # of all the logits
    dtype: torch.dtype  # of the logits, which is autocast's if that is on


def checked_operands(bias: Tensor | None, h: Tensor, weight: Tensor) -> Operands:
    note_if_traced(weight, bias)
    check_dense("weight", weight, _ORDER)
    like = weight if is_compiling() else memory_of(weight)
    check_weight(like, "(out_features, in_features)", _ORDER)
    classes, width = like.shape
    check_extent(classes, "features")
    lower = autocast_type(like)

    def cast(name: str, tensor: Tensor) -> Tensor:
        if tensor.device != like.device:
            raise device_error(name, tensor, like)
        if tensor.dtype == like.dtype:
            return tensor
        if lower is None or not tensor.is_floating_point():
            raise TypeError(
                f"the {name} is {tensor.dtype} but the weight is {like.dtype}. "
                "Cast one to the other's type."
            )
        return tensor.to(like.dtype)

    check_dense("h", h, "It is the hidden layer's output. For sparse input, see SparseLinear.")
    if h.shape[-1:] != (width,):
        advice = " If the weight is transposed, pass weight.T." * (h.shape[-1:] == (classes,))
        raise ValueError(
            f"h must be (..., {width}) for a weight of shape {tuple(like.shape)}, but has shape "
            f"{tuple(h.shape)}.{advice}"
        )
    if bias is not None:
        check_dense("bias", bias, _ORDER)
        if bias.shape != (classes,):
            raise ValueError(
                f"the bias must have one entry for each of the {classes} outputs, but has shape "
                f"{tuple(bias.shape)}"
            )
        bias = cast("bias", bias)
    shape = torch.Size((*h.shape[:-1], classes))
    return Operands(cast("input", h), weight, bias, shape, lower or like.dtype)


def eager_operands(layer: Layer, h: Tensor, what: str, way_out: str) -> Operands:
    """For a loss or the top-k, which read their arguments on the host. `h` becomes a matrix."""
    weight, bias = layer._current_parameters(h)
    is_symbolic = isinstance(h, Proxy) or isinstance(weight, Proxy)
    if is_symbolic or is_exporting() or is_tracing() or streams.is_capturing():
        raise RuntimeError(
            f"{what} cannot be captured, traced or exported, since its work depends on the numbers "
            f"in its arguments. {way_out}"
        )
    operands = checked_operands(bias, h, weight)
    return operands._replace(h=operands.h.reshape(math.prod(h.shape[:-1]), h.shape[-1]))


def checked_positions(name: str, positions: Input, operands: Operands) -> SparseBatch:
    """As a batch of the logits' shape. Only a SciPy matrix is moved to their device."""
    batch = as_batch(positions)
    if batch.shape != operands.shape:
        is_transposed = len(batch.shape) == 2 and batch.shape[::-1] == operands.shape
        advice = " It looks transposed: rows must be samples." if is_transposed else ""
        raise ValueError(
            f"`{name}` must have a row for each row of h and a column for each output, which is "
            f"{tuple(operands.shape)}, but has shape {tuple(batch.shape)}.{advice}"
        )
    if not isinstance(positions, SparseBatch | Tensor):
        batch = batch.to(operands.h.device)
    if batch.device != operands.h.device:
        raise device_error(f"`{name}` argument", batch.values, operands.h)
    return kept_safe(traced_kernels() or REFERENCE, batch, *operands[:3])  # type: ignore[no-any-return]


def checked_matrix(name: str, positions: Input, operands: Operands) -> SparseBatch:
    """As `checked_positions`, but with two dimensions and no spare room."""
    x = checked_positions(name, positions, operands)._without_spare_room()
    shape = torch.Size((len(x.offsets) - 1, x.shape[-1]))
    return trusted_batch(x.offsets, x.indices, x.values, shape)
