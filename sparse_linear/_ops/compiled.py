"""The product as compilers see it.

torch.compile gets registered operators over the native kernels. torch.export gets standard
operators alone, so that its result runs where this package is not installed.
"""

from typing import Any

import torch
from torch import Tensor

from sparse_linear._backends import backend_for
from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.coordinates import row_of_each_entry
from sparse_linear._training import backlog as _deferred


def compiled_product(
    x: SparseBatch, weight: Tensor, bias: Tensor | None, alpha: float, beta: float
) -> Tensor:
    rows, width = x.offsets.shape[0] - 1, weight.shape[1]
    if bias is not None and bias.dim() != 1:
        bias = bias.reshape(rows, width)
    out: Tensor = forward(x.offsets, x.indices, x.values, weight, bias, float(alpha), float(beta))
    return out if len(x.shape) == 2 else out.view(*x.shape[:-1], width)


def exported_product(
    x: SparseBatch, weight: Tensor, bias: Tensor | None, alpha: float, beta: float
) -> Tensor:
    """Every target lowers these operators correctly.

    Not so embedding_bag, whose per-sample weights torch-mlir drops, nor index_add, whose ScatterND
    loses repeated rows in multithreaded onnxruntime.
    """
    wide, width = torch.promote_types(weight.dtype, torch.float32), weight.shape[1]
    rows = row_of_each_entry(x.offsets, x.indices.shape[0])
    terms = weight.index_select(0, x.indices.long()).to(wide) * x.values.to(wide).unsqueeze(1)
    out = terms.new_zeros((x.offsets.shape[0] - 1, width))
    out = out.scatter_add(0, rows.unsqueeze(1).expand(-1, width), terms)
    if len(x.shape) != 2:
        out = out.view(*x.shape[:-1], width)
    if alpha != 1:
        out = out * alpha
    if bias is not None:
        out = out + (bias.to(wide) if beta == 1 else bias.to(wide) * beta)
    return out.to(weight.dtype)


def _batch(offsets: Tensor, indices: Tensor, values: Tensor, features: int) -> SparseBatch:
    shape = torch.Size((offsets.shape[0] - 1, features))
    return trusted_batch(offsets.contiguous(), indices.contiguous(), values, shape)


@torch.library.custom_op("sparse_linear::forward", mutates_args=())
def forward(
    offsets: Tensor,
    indices: Tensor,
    values: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    alpha: float,
    beta: float,
) -> Tensor:
    x = _batch(offsets, indices, values, weight.shape[0])
    if _deferred.backlogs:  # not a mutation: the rows already have these values, in effect
        _deferred.catch_up(weight, x.indices)
    return backend_for(weight).forward(x, weight, bias, alpha, beta)


@torch.library.custom_op("sparse_linear::weight_gradient", mutates_args=())
def weight_gradient(
    offsets: Tensor, indices: Tensor, values: Tensor, features: int, upstream: Tensor, alpha: float
) -> Tensor:
    x = _batch(offsets, indices, values, features)
    return backend_for(upstream).weight_gradient(x, upstream, alpha)


@torch.library.custom_op("sparse_linear::values_gradient", mutates_args=())
def values_gradient(
    offsets: Tensor, indices: Tensor, upstream: Tensor, weight: Tensor, alpha: float
) -> Tensor:
    x = _batch(offsets, indices, indices, weight.shape[0])  # its values are not read
    return backend_for(weight).values_gradient(x, upstream, weight, alpha)


@torch.library.custom_op("sparse_linear::bias_gradient", mutates_args=())
def bias_gradient(upstream: Tensor, beta: float) -> Tensor:
    return backend_for(upstream).bias_gradient(upstream, beta)


forward.register_fake(
    lambda offsets, indices, values, weight, *_: weight.new_empty(
        (offsets.shape[0] - 1, weight.shape[1])
    )
)
weight_gradient.register_fake(
    lambda offsets, indices, values, features, upstream, _: upstream.new_empty(
        (features, upstream.shape[1])
    )
)
values_gradient.register_fake(
    lambda offsets, indices, upstream, *_: upstream.new_empty(indices.shape)
)
bias_gradient.register_fake(lambda upstream, _: upstream.new_empty(upstream.shape[1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, bias, ctx.alpha, ctx.beta = inputs
    ctx.save_for_backward(*tensors)
    ctx.bias_is_one_row = bias is not None and bias.dim() == 1


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    offsets, indices, values, weight = ctx.saved_tensors
    wants_values, wants_weight, wants_bias = ctx.needs_input_grad[2:5]
    of_values = of_weight = of_bias = None
    if wants_values:
        of_values = values_gradient(offsets, indices, upstream, weight, ctx.alpha)
    if wants_weight:
        of_weight = weight_gradient(offsets, indices, values, weight.shape[0], upstream, ctx.alpha)
    if wants_bias:
        of_bias = bias_gradient(upstream, ctx.beta) if ctx.bias_is_one_row else upstream * ctx.beta
    return None, None, of_values, of_weight, of_bias, None, None


forward.register_autograd(_backward, setup_context=_save)
