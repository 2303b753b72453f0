"""The products for torch.compile: registered operators over the native kernels."""

from typing import Any

import torch
from torch import Tensor

from sparse_linear._core.arguments import Batch, Csr, QuantizedWeight
from sparse_linear._core.kernels import kernels_for
from sparse_linear._core.reference import Kernels
from sparse_linear._core.slots import current_rows, slot_of


def _may_break_for(weight: Tensor) -> bool:
    """A deferred or lazy step needs the factors, unless the user forbids a break in the graph."""
    from torch._dynamo.symbolic_convert import InstructionTranslator  # until that is public

    slot = slot_of(weight)
    if slot is None or not slot.needs_rows:
        return False
    slot.gets_rows = True
    return not InstructionTranslator.current_tx().one_graph


# As torch.compiler.assume_constant_result, until that no longer imports the whole compiler.
_may_break_for._dynamo_marked_constant = True  # type: ignore[attr-defined]


class CompiledKernels(Kernels):
    def may_break_for(self, weight: Tensor) -> bool:
        return isinstance(weight, torch.nn.Parameter) and _may_break_for(weight)

    def forward(
        self, x: Batch, weight: Tensor, bias: Tensor | None, alpha: float, beta: float
    ) -> Tensor:
        rows, width = x.offsets.shape[0] - 1, weight.shape[1]
        if bias is not None and bias.dim() != 1:
            bias = bias.reshape(rows, width)
        out: Tensor = forward(*_parts(x), weight, bias, float(alpha), float(beta))
        return out if len(x.shape) == 2 else out.view(*x.shape[:-1], width)

    def quantized_forward(self, x: Batch, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        out: Tensor = quantized_forward(*_parts(x), weight.packed, weight.width, bias)
        return out.view(*x.shape[:-1], weight.width)

    def values_gradient(
        self, x: Batch, upstream: Tensor, weight: Tensor, alpha: float, bias: Tensor | None = None
    ) -> Tensor:
        rows = upstream.reshape(x.offsets.shape[0] - 1, upstream.shape[-1])
        return values_gradient(x.offsets, x.indices, rows, weight, alpha, bias)  # type: ignore[no-any-return]

    def copies(self, x: Batch) -> tuple[Tensor, ...]:
        return copies(*_parts(x))  # type: ignore[no-any-return]


def _parts(x: Batch) -> tuple[Tensor, Tensor, Tensor]:
    return x.offsets, x.indices, x.values


def _batch(offsets: Tensor, indices: Tensor, values: Tensor, features: int) -> Csr:
    return Csr(offsets.contiguous(), indices.contiguous(), values, (len(offsets) - 1, features))


def _copies(offsets: Tensor, indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return offsets.clone(), indices.clone(), values.clone()


# The compiler would drop a plain `clone`.
copies = torch.library.custom_op("sparse_linear::copies", _copies, mutates_args=())
copies.register_fake(_copies)
copies.register_autograd(lambda ctx, *gradients: (None, None, gradients[2]))


@torch.library.custom_op("sparse_linear::quantized_forward", mutates_args=())
def quantized_forward(
    offsets: Tensor,
    indices: Tensor,
    values: Tensor,
    packed: Tensor,
    width: int,
    bias: Tensor | None,
) -> Tensor:
    x = _batch(offsets, indices, values, packed.shape[0])
    return kernels_for(packed).quantized_forward(x, QuantizedWeight(packed, width), bias)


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
    weight = current_rows(weight, x.indices)
    return kernels_for(weight, values, bias).forward(x, weight, bias, alpha, beta)


@torch.library.custom_op("sparse_linear::weight_gradient", mutates_args=())
def weight_gradient(
    offsets: Tensor, indices: Tensor, values: Tensor, features: int, upstream: Tensor, alpha: float
) -> Tensor:
    x = _batch(offsets, indices, values, features)
    return kernels_for(upstream).weight_gradient(x, upstream, alpha)


@torch.library.custom_op("sparse_linear::values_gradient", mutates_args=())
def values_gradient(
    offsets: Tensor,
    indices: Tensor,
    upstream: Tensor,
    weight: Tensor,
    alpha: float,
    bias: Tensor | None = None,
) -> Tensor:
    x = _batch(offsets, indices, indices, weight.shape[0])  # its values are not read
    weight = current_rows(weight, x.indices)
    bias = None if bias is None else current_rows(bias, x.indices)
    return kernels_for(upstream, weight, bias).values_gradient(x, upstream, weight, alpha, bias)


@torch.library.custom_op("sparse_linear::bias_gradient", mutates_args=())
def bias_gradient(upstream: Tensor, beta: float) -> Tensor:
    return kernels_for(upstream).bias_gradient(upstream, beta)


quantized_forward.register_fake(
    lambda offsets, indices, values, packed, width, _: values.new_empty(
        (offsets.shape[0] - 1, width)
    )
)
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


def _save_for_logits(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.alpha = inputs[4]


def _backward_of_logits(ctx: Any, values: Tensor) -> tuple[Tensor | None, ...]:
    offsets, indices, h, weight = ctx.saved_tensors
    wants_h, wants_weight = ctx.needs_input_grad[2:4]
    of_h = of_weight = of_bias = None
    if wants_h:
        of_h = forward(offsets, indices, values, weight, None, ctx.alpha, 0.0)
    if wants_weight:
        of_weight = weight_gradient(offsets, indices, values, weight.shape[0], h, ctx.alpha)
    if any(ctx.needs_input_grad[5:]):  # a bias that was left out has no entry
        ones = h.new_ones(h.shape[0], 1)
        of_bias = weight_gradient(offsets, indices, values, weight.shape[0], ones, 1.0)[:, 0]
    return None, None, of_h, of_weight, None, of_bias


forward.register_autograd(_backward, setup_context=_save)
values_gradient.register_autograd(_backward_of_logits, setup_context=_save_for_logits)
