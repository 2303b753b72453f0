"""`addmm`: checks the arguments and brings them to one type and one device."""

import math
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from sparse_linear._backends.reference import REFERENCE
from sparse_linear._batch import SparseBatch
from sparse_linear._batch.conversion import Input, as_batch, as_private_batch
from sparse_linear._batch.dense import as_tensor
from sparse_linear._batch.validation import check_real
from sparse_linear._compat import is_any_autocast_enabled, is_jit_tracing
from sparse_linear._ops import autograd, compiled, exported
from sparse_linear._ops.checks import autocast_type, check_input, check_weight, device_error
from sparse_linear._ops.native import try_forward
from sparse_linear._ops.route import Route, choose_route
from sparse_linear._ops.saved import snapshot
from sparse_linear._training import views
from sparse_linear._training.guard import plain_of


def addmm(
    bias: Tensor | None,
    x: Input,
    weight: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    sparse_grad: bool = False,
) -> Tensor:
    """Computes `beta * bias + alpha * (x @ weight)`, as `torch.addmm` does.

    Args:
        bias: None, or a tensor that broadcasts to the result. With `beta=0` it is not read.
        x: `(..., in_features)`: a SciPy sparse matrix, a tensor of any layout, or a SparseBatch.
            Its values are cast to the weight's type. A SciPy matrix is moved to its device too.
        weight: `(in_features, out_features)`. It is copied on every call unless contiguous.
        beta: multiplies the bias.
        alpha: multiplies the product.
        sparse_grad: give `weight` a COO gradient with one row for each distinct column of a
            sparse `x`. A weight that is computed from other tensors may get a dense one.

    Returns:
        A dense tensor, `(..., out_features)`, of the weight's type or else autocast's.

    Example:
        >>> weight = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> sl.addmm(torch.ones(2), sl.multi_hot([[0, 2]], 3), weight)
        tensor([[7., 9.]])
    """
    if type(alpha) is not int or type(beta) is not int:
        alpha, beta = _as_float("alpha", alpha), _as_float("beta", beta)
    if not isinstance(weight, Tensor):
        _check_weight(weight)
    route = choose_route(weight, sparse_grad)
    if (
        route is Route.NATIVE
        and type(x) is SparseBatch
        and alpha == beta == 1
        and not torch.is_grad_enabled()
        and (out := try_forward(x, weight, bias)) is not None
    ):
        return out

    like = weight if is_compiling() else plain_of(weight)
    _check_weight(like)
    if route is Route.REFERENCE and is_jit_tracing():
        views.note_tracing(weight)
    if isinstance(x, SparseBatch):
        batch = x
    elif not isinstance(x, Tensor):
        is_kept = like.is_cpu and torch.is_grad_enabled()
        batch = as_private_batch(x) if is_kept else as_batch(x)
        if not like.is_cpu:
            batch = batch.to(like.device, like.dtype)
    elif x.layout != torch.strided or x.is_nested:
        batch = as_batch(x)
    else:
        if not is_compiling():
            views.note_if_capturing(like)
        return _dense_addmm(bias, x, weight, beta, alpha)

    check_input(batch.shape, batch.values, like)
    if batch.values.dtype != like.dtype:
        batch = batch.to(dtype=like.dtype)
    if bias is not None:
        bias = _fitted_bias(bias, batch.shape, like, beta)
    if batch._borrows and autograd.needs_graph(batch.values, weight):
        batch = snapshot(batch, route)
    if route is Route.NATIVE:
        out = autograd.product(batch, weight, bias, beta, autograd.Options(alpha, sparse_grad))
    elif route is Route.COMPILED:
        out = compiled.product(batch, weight, bias, alpha, beta)
    elif route is Route.EXPORTED:
        out = exported.product(batch, weight, bias, alpha, beta)
    else:
        out = REFERENCE.forward(batch, weight, bias, alpha, beta)
    # Casting the weight, as autocast does for nn.Linear, would cost more than the product.
    lower = autocast_type(like) if is_any_autocast_enabled() else None
    return out if lower is None else out.to(lower)


def _matmul(x: SparseBatch, dense: Any) -> Tensor:
    """`x @ dense`, for a matrix or a vector. The result has the type of `dense`."""
    if isinstance(dense, np.ndarray):
        dense = as_tensor(dense, "the right side of @")
        dense = dense.clone() if autograd.needs_graph(x.values) else dense  # the array may change
    if not isinstance(dense, Tensor) or dense.layout != torch.strided:
        got = dense.layout if isinstance(dense, Tensor) else type(dense).__name__
        raise TypeError(f"the right side of @ must be a dense tensor or array, but is {got}")
    return addmm(None, x, dense[:, None])[..., 0] if dense.dim() == 1 else addmm(None, x, dense)


SparseBatch.__matmul__ = _matmul  # type: ignore[method-assign]


def _dense_addmm(
    bias: Tensor | None, x: Tensor, weight: Tensor, beta: float, alpha: float
) -> Tensor:
    check_real(x)
    check_input(x.shape, x, weight)
    rows, width = math.prod(x.shape[:-1]), weight.shape[1]
    bias = weight.new_zeros(width) if bias is None else _fitted_bias(bias, x.shape, weight, beta)
    bias = bias if bias.dim() == 1 else bias.reshape(rows, width)
    matrix = x.reshape(rows, x.shape[-1]).to(weight.dtype)
    return torch.addmm(bias, matrix, weight, beta=beta, alpha=alpha).view(*x.shape[:-1], width)


def _check_weight(weight: Tensor) -> None:
    check_weight(weight, "(in_features, out_features)", "The order is addmm(bias, x, weight).")


def _fitted_bias(bias: Tensor, input_shape: torch.Size, weight: Tensor, beta: float) -> Tensor:
    """The bias as one row, or else expanded to the shape of the result."""
    if not isinstance(bias, Tensor) or bias.layout != torch.strided:
        got = bias.layout if isinstance(bias, Tensor) else type(bias).__name__
        raise TypeError(f"bias must be a dense tensor or None, but is {got}")
    if bias.device != weight.device:
        raise device_error("bias", bias, weight)
    if bias.dtype != weight.dtype:
        if not bias.is_floating_point() or autocast_type(weight) is None:
            raise TypeError(
                f"bias is {bias.dtype} but weight is {weight.dtype}. Cast one to the other's type."
            )
        bias = bias.to(weight.dtype)
    width = weight.shape[1]
    if bias.shape != (width,):
        shape = (*input_shape[:-1], width)
        sizes = zip(reversed(bias.shape), reversed(shape), strict=False)
        if bias.dim() > len(shape) or any(got not in (1, wanted) for got, wanted in sizes):
            raise ValueError(
                f"a bias of shape {tuple(bias.shape)} does not broadcast to the result, {shape}"
            )
        one_row = math.prod(bias.shape[:-1]) == 1
        bias = bias.flatten().expand(width) if one_row else bias.expand(shape)
    if beta == 0:  # torch.addmm then ignores even a NaN, and gives a gradient of zeros
        return bias.masked_fill(bias.new_ones((), dtype=torch.bool), 0)
    return bias


def _as_float(name: str, number: object) -> float:
    if not isinstance(number, Real):
        raise TypeError(f"{name} must be a real number, but is {type(number).__name__}")
    return float(number)
