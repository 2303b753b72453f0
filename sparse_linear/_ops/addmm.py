"""`addmm`: checks the arguments and brings them to one type and one device."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from sparse_linear._batch.batch import SparseBatch, batch_of_csr
from sparse_linear._batch.conversion import Input, as_batch
from sparse_linear._core import streams
from sparse_linear._core.kernels import by_device, kernels_for, traced_kernels
from sparse_linear._core.native import CPU, device_if_fit
from sparse_linear._core.private import is_any_autocast_enabled, unwrap_dead_wrappers
from sparse_linear._core.reference import Kernels
from sparse_linear._core.slots import memory_of, references
from sparse_linear._core.validation import check_real
from sparse_linear._ops import autograd, checks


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
        sparse_grad: give `weight` a COO gradient, for another package's optimizer that wants
            one. Those of `sl.optim` are faster without it.

    Returns:
        A dense tensor, `(..., out_features)`, of the weight's type or else autocast's.

    Example:
        >>> weight = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> sl.addmm(torch.ones(2), sl.multi_hot([[0, 2]], 3), weight)
        tensor([[7., 9.]])
    """
    if (traced := traced_kernels()) is not None:
        return _traced_addmm(traced, bias, x, weight, beta, alpha, sparse_grad)
    reference = references.get(id(weight)) if references else None
    slot = None if reference is None else reference()
    like = weight if slot is None else slot.updater.memory_of(weight)

    batch: Any = x
    if owns := type(x) is not SparseBatch:
        # A matrix that the backward pass will read must be copied, and the copy checked.
        batch = batch_of_csr(x, is_grad_enabled() and getattr(like, "is_cpu", False))
        owns = batch is not None
    device = device_if_fit(batch, like, bias, alpha, beta)
    if (kernels := by_device.get(device)) is None:
        bias, weight, like = unwrap_dead_wrappers((bias, weight, like))
        batch, bias, beta, alpha = _fitted(batch if owns else x, x, bias, like, beta, alpha)
        if isinstance(batch, Tensor):
            return _dense_addmm(bias, batch, weight, beta, alpha)
        kernels = kernels_for(like, batch.values, bias)

    may_cast = device is not CPU or is_any_autocast_enabled()
    out = autograd.product(kernels, batch, weight, bias, alpha, beta, sparse_grad, slot, owns)
    return _as_autocast(out, like) if may_cast else out


def _traced_addmm(
    traced: Kernels,
    bias: Tensor | None,
    x: Input,
    weight: Tensor,
    beta: float,
    alpha: float,
    sparse_grad: bool,
) -> Tensor:
    checks.note_if_traced(weight)
    batch, bias, beta, alpha = _fitted(x, x, bias, weight, beta, alpha)
    if isinstance(batch, Tensor):
        return _dense_addmm(bias, batch, weight, beta, alpha)
    if autograd.must_leave_graph(traced, sparse_grad, weight):
        out = autograd.eager_product(batch, weight, bias, alpha, beta, sparse_grad)
    else:
        batch = autograd.kept_safe(traced, batch, batch.values, weight)
        out = traced.forward(batch, weight, bias, alpha, beta)
    return _as_autocast(out, weight)


def _as_autocast(out: Tensor, weight: Tensor) -> Tensor:
    """Casting the weight, as autocast does for nn.Linear, would cost more than the product."""
    lower = checks.autocast_type(weight)
    return out if lower is None else out.to(lower)


def _fitted(
    x: Input, given: Input, bias: Tensor | None, weight: Tensor, beta: float, alpha: float
) -> tuple[SparseBatch | Tensor, Tensor | None, float, float]:
    """Checked, and of the weight's type. `x` is the `given` input, or a batch made from it."""
    alpha, beta = _as_number("alpha", alpha), _as_number("beta", beta)
    order = "The order is addmm(bias, x, weight)."
    checks.check_weight(weight, "(in_features, out_features)", order)
    if isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested:
        check_real(x)
        checks.check_input(x.shape, x, weight)
    else:
        x = as_batch(x)
        if not (weight.is_cpu or isinstance(given, (SparseBatch, Tensor))):
            x = x.to(weight.device, weight.dtype)
        checks.check_input(x.shape, x.values, weight)
    bias = bias if bias is None else _fitted_bias(bias, x.shape, weight, beta)
    return x if x.dtype == weight.dtype else x.to(dtype=weight.dtype), bias, beta, alpha


def _dense_addmm(
    bias: Tensor | None, x: Tensor, weight: Tensor, beta: float, alpha: float
) -> Tensor:
    if not is_compiling():
        streams.note_if_capturing(memory_of(weight))
    rows, width = math.prod(x.shape[:-1]), weight.shape[1]
    bias = weight.new_zeros(width) if bias is None else bias
    bias = bias if bias.dim() == 1 else bias.reshape(rows, width)
    matrix = x.reshape(rows, x.shape[-1])
    return torch.addmm(bias, matrix, weight, beta=beta, alpha=alpha).view(*x.shape[:-1], width)


def _fitted_bias(bias: Tensor, input_shape: torch.Size, weight: Tensor, beta: float) -> Tensor:
    """The bias as one row, or else expanded to the shape of the result."""
    checks.check_dense("bias", bias, "Pass None for no bias.")
    if bias.device != weight.device:
        raise checks.device_error("bias", bias, weight)
    if bias.dtype != weight.dtype:
        if not bias.is_floating_point() or checks.autocast_type(weight) is None:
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


def _as_number(name: str, number: object) -> float:
    if type(number) is int:
        return number
    if not isinstance(number, Real):
        raise TypeError(f"{name} must be a real number, but is {type(number).__name__}")
    return float(number)
