"""`h @ weight.T + bias` at chosen positions, and its differentiation.

The logits are the product's values gradient, so their own gradients are in _ops/autograd.py. A
sampled loss also takes whole rows of the parameters. One Function gives both, so that each
parameter gets one sparse gradient, and not two that must be merged.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.conversion import Input
from sparse_linear._core.kernels import kernels_for, traced_kernels
from sparse_linear._core.private import never_entered_by_compiler, not_compiled
from sparse_linear._core.slots import current_rows, slot_of
from sparse_linear._ops import autograd
from sparse_linear._ops.autograd import Options, materialized
from sparse_linear._sampled.operands import Operands, checked_operands, checked_positions


class Chosen(NamedTuple):
    logits: Tensor  # one for each stored entry
    weight: Tensor | None  # the rows of the drawn classes
    bias: Tensor | None


def sampled_addmm(
    bias: Tensor | None, h: Tensor, weight: Tensor, at: Input, *, sparse_grad: bool = False
) -> SparseBatch:
    """Computes `h @ weight.T + bias` at the stored positions of `at`, and nowhere else.

    Args:
        bias: None, or `(out_features,)`.
        h: a dense tensor, `(..., in_features)`.
        weight: `(out_features, in_features)`, as `nn.Linear`'s is.
        at: `(..., out_features)`: a SciPy sparse matrix, a tensor of any layout, or a SparseBatch.
            Its values are not used.
        sparse_grad: give `weight` and `bias` COO gradients, with a row for each distinct column.

    Returns:
        A SparseBatch with the entries of `sl.as_batch(at)`, in their order, and a logit as the
        value of each. A position that is stored twice gets its logit twice.

    Example:
        >>> at = sl.multi_hot([[0, 4], [2]], 5)
        >>> sl.sampled_addmm(None, torch.ones(2, 3), torch.ones(5, 3), at).values
        tensor([3., 3., 3.])
    """
    operands = checked_operands(bias, h, weight)
    at = checked_positions("at", at, operands)
    return at._with_own_values(chosen(operands, at, None, sparse_grad).logits.to(operands.dtype))


def chosen(operands: Operands, at: SparseBatch, drawn: Tensor | None, sparse_grad: bool) -> Chosen:
    """The logits at `at` and the parameters' `drawn` rows. With those, `h` must be a matrix."""
    h, weight, bias = operands[:3]
    trained = weight if bias is None or weight.requires_grad else bias
    traced = traced_kernels()
    if traced is None or autograd.must_leave_graph(traced, sparse_grad, trained):
        return _eager(operands, at, drawn, sparse_grad)
    logits = traced.values_gradient(at, h, weight, 1.0, bias)
    if drawn is None:
        return Chosen(logits, None, None)
    return Chosen(logits, weight[drawn], None if bias is None else bias[drawn])


def _eager(operands: Operands, at: SparseBatch, drawn: Tensor | None, sparse_grad: bool) -> Chosen:
    if is_compiling():
        return _outside_the_graph(operands, at, drawn, sparse_grad)
    h, weight, bias = operands[:3]
    if not autograd.needs_graph(h, weight, bias):
        return _compute(h, weight, bias, at, drawn, is_training=False)
    options = [
        (1.0, "dense" if p is None else autograd.form_for(p, slot_of(p), sparse_grad))
        for p in (weight, bias)
    ]
    return Chosen(*_Chosen.apply(h, weight, bias, at, drawn, *options))  # type: ignore[no-untyped-call]


_outside_the_graph = not_compiled(_eager)


def _compute(
    h: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    at: SparseBatch,
    drawn: Tensor | None,
    is_training: bool,
) -> Chosen:
    weight_rows = current_rows(weight, at.indices, is_training)
    bias_rows = None if bias is None else current_rows(bias, at.indices, is_training)
    kernels = kernels_for(h, weight_rows, bias_rows)
    logits = kernels.values_gradient(at, h, weight_rows, 1.0, bias_rows)
    if drawn is None:
        return Chosen(logits, None, None)

    def rows(parameter: Tensor) -> Tensor:
        return current_rows(parameter, drawn, is_training).index_select(0, drawn)

    return Chosen(logits, rows(weight), None if bias is None else rows(bias))


def _below_one_hot(drawn: Tensor, x: SparseBatch, of_drawn: Tensor) -> SparseBatch:
    """A row for each drawn class, and then the rows of `x`, whose spare room must stay last."""
    count = len(drawn)
    offsets = torch.cat([torch.arange(count, device=drawn.device), x.offsets.long() + count])
    indices = torch.cat([drawn.to(x.indices.dtype), x.indices])
    shape = torch.Size((len(offsets) - 1, x.shape[-1]))
    return trusted_batch(offsets, indices, torch.cat([of_drawn, x.values]), shape)


class _Chosen(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        h: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        at: SparseBatch,
        drawn: Tensor | None,
        *options: Options,
    ) -> tuple[Tensor | None, ...]:
        autograd.save(ctx, at, h, weight, options, drawn)
        return tuple(_compute(h, weight, bias, at, drawn, is_training=True))

    @staticmethod
    @never_entered_by_compiler
    def backward(
        ctx: Any, of_logits: Tensor, of_drawn_weight: Tensor, of_drawn_bias: Tensor
    ) -> tuple[Tensor | None, ...]:
        traced = traced_kernels(of_logits)
        offsets, indices, drawn, h, weight = autograd.saved(ctx)
        x = trusted_batch(offsets, indices, materialized(of_logits), ctx.shape)
        for_weight, for_bias = ctx.options
        of_h = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            of_h = autograd.gradient_product(x, weight, for_weight, traced)
        if ctx.needs_input_grad[1]:
            whole = x
            if drawn is not None:
                whole = _below_one_hot(drawn, x, h.new_ones(len(drawn)))
                h = torch.cat([materialized(of_drawn_weight), h])
            of_weight = autograd.weight_gradient(
                whole, h, for_weight, traced, (ctx, 1), owns=drawn is not None
            )
        if ctx.needs_input_grad[2]:
            if drawn is not None:
                x = _below_one_hot(drawn, x, materialized(of_drawn_bias))
            ones = torch.ones(len(x.offsets) - 1, 1, dtype=x.dtype, device=x.device)
            of_bias = autograd.weight_gradient(
                x, ones, for_bias, traced, (ctx, 2), is_vector=True, owns=drawn is not None
            )
        return of_h, of_weight, of_bias, None, None, None, None
