"""Differentiation of `x @ weight`.

The product and its two gradients are each linear in both arguments, and the gradients of any one
of the three are the other two. So three Functions that call one another give every order.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from sparse_linear import _streams
from sparse_linear._backends import backend_for
from sparse_linear._backends.arguments import RowSparse
from sparse_linear._backends.reference import REFERENCE, valid_entries
from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._compat import (
    Function,
    direct_apply,
    is_zero_tensor,
    never_entered_by_compiler,
    not_compiled,
)
from sparse_linear._ops import native
from sparse_linear._ops.computed_weight import takes_sparse_gradient
from sparse_linear._ops.half_gradient import summable
from sparse_linear._ops.route import Route, choose_route
from sparse_linear._ops.saved import save_with_weight, saved_with_weight
from sparse_linear._training import accumulation
from sparse_linear._training.own_gradients import as_gradient, touched_rows
from sparse_linear._training.state import state_of


class Options(NamedTuple):
    alpha: float
    sparse_grad: bool


def product(
    x: SparseBatch, weight: Tensor, bias: Tensor | None, beta: float, options: Options
) -> Tensor:
    if is_compiling():
        return _outside_the_graph(x, weight, bias, beta, options)
    if needs_graph(bias, x.values, weight):
        if options.sparse_grad and not asks_sparse(weight):
            options = options._replace(sparse_grad=False)
        return _apply_product(x.values, weight, bias, x, beta, options)
    return native.forward(x, weight, bias, options.alpha, beta)


_outside_the_graph = not_compiled(product)


def asks_sparse(weight: Tensor) -> bool:
    """Notes that the weight is about to get a sparse gradient, unless it cannot take one."""
    if (state := state_of(weight)) is None:
        return takes_sparse_gradient(weight)
    state.expects_sparse_gradient = True
    return True


def before_adding(gradient: Tensor, ctx: Any, position: int) -> None:
    """For the gradient of the weight that is a Function's input at this position."""
    is_watched = _streams.is_on_gpu(gradient) and gradient.is_sparse
    if (
        is_watched
        and (leaf := getattr(ctx.next_functions[position][0], "variable", None)) is not None
    ):
        accumulation.before_adding(gradient, leaf)


def gradient_product(x: SparseBatch, weight: Tensor, options: Options, route: Route) -> Tensor:
    if route is not Route.NATIVE:
        return REFERENCE.forward(x, weight, None, options.alpha, 0.0)
    return product(x, weight, None, 0.0, options)


def weight_gradient(
    x: SparseBatch, upstream: Tensor, options: Options, route: Route, is_vector: bool = False
) -> Tensor:
    """With `is_vector`, `upstream` has one column and the result has no such dimension."""
    is_recorded = needs_graph(x.values, upstream)
    if route is not Route.NATIVE:
        dense = REFERENCE.weight_gradient(x, upstream, options.alpha)
    elif options.sparse_grad:
        rows = (_recorded_rows if is_recorded else touched_rows)(x, upstream, options.alpha)
        shape = (x.shape[-1],) if is_vector else (x.shape[-1], upstream.shape[-1])
        return summable(as_gradient(rows, shape))
    elif is_recorded:
        dense = _WeightGradient.apply(x.values, upstream, x, options)
    else:
        dense = backend_for(upstream, x.values).weight_gradient(x, upstream, options.alpha)
    return dense.squeeze(1) if is_vector else dense


def _recorded_rows(x: SparseBatch, upstream: Tensor, alpha: float) -> RowSparse:
    """The dense gradient of the batch without its untouched columns, which is differentiable."""
    valid = valid_entries(x)
    columns = x.indices[valid].long().unique()
    slots = torch.where(valid, torch.searchsorted(columns, x.indices.long()), -1)
    compact = trusted_batch(x.offsets, slots, x.values, torch.Size((*x.shape[:-1], len(columns))))
    dense = Options(alpha, sparse_grad=False)
    return RowSparse(columns[None], _WeightGradient.apply(x.values, upstream, compact, dense))


def _values_gradient(
    x: SparseBatch, upstream: Tensor, weight: Tensor, options: Options, route: Route
) -> Tensor:
    if route is not Route.NATIVE:
        return REFERENCE.values_gradient(x, upstream, weight, options.alpha)
    if needs_graph(upstream, weight):
        return _ValuesGradient.apply(upstream, weight, x, options)
    return native.values_gradient(x, upstream, weight, options.alpha)


def _bias_gradient(upstream: Tensor, beta: float, route: Route) -> Tensor:
    differentiable = route is not Route.NATIVE or needs_graph(upstream)
    return (REFERENCE if differentiable else backend_for(upstream)).bias_gradient(upstream, beta)


def needs_graph(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _save(ctx: Any, x: SparseBatch, first: Tensor, second: Tensor, options: Options) -> None:
    """Keeps each factor only if the other, an input in the same order, needs a gradient."""
    wants_first, wants_second = ctx.needs_input_grad[:2]
    others = (x.offsets, x.indices, first if wants_second else None)
    save_with_weight(ctx, *others, weight=second if wants_first else None)
    ctx.shape, ctx.options = x.shape, options


def materialized(upstream: Tensor) -> Tensor:
    """Autograd may hand over a sparse tensor, or zeros that have no memory."""
    if upstream.layout != torch.strided:
        return upstream.to_dense()
    return upstream.clone() if is_zero_tensor(upstream) else upstream


class _Product(Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        x: SparseBatch,
        beta: float,
        options: Options,
    ) -> Tensor:
        _save(ctx, x, values, weight, options)
        ctx.beta = beta
        ctx.bias_is_one_row = bias is not None and bias.dim() == 1
        return native.forward(x, weight, bias, options.alpha, beta, is_training=True)

    @staticmethod
    @never_entered_by_compiler
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        route = choose_route(upstream, is_backward=True)
        offsets, indices, values, weight = saved_with_weight(ctx)
        x, upstream = trusted_batch(offsets, indices, values, ctx.shape), materialized(upstream)
        of_values = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            of_values = _values_gradient(x, upstream, weight, ctx.options, route)
        if ctx.needs_input_grad[1]:
            of_weight = weight_gradient(x, upstream, ctx.options, route)
            before_adding(of_weight, ctx, 1)
        if ctx.needs_input_grad[2]:
            one_row = ctx.bias_is_one_row
            of_bias = _bias_gradient(upstream, ctx.beta, route) if one_row else upstream * ctx.beta
        return of_values, of_weight, of_bias, None, None, None


_apply_product = direct_apply(_Product)


class _WeightGradient(Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, upstream: Tensor, x: SparseBatch, options: Options
    ) -> Tensor:
        _save(ctx, x, values, upstream, options)
        return backend_for(upstream, values).weight_gradient(x, upstream, options.alpha)

    @staticmethod
    @never_entered_by_compiler
    def backward(ctx: Any, like_weight: Tensor) -> tuple[Tensor | None, ...]:
        route = choose_route(like_weight, is_backward=True)
        offsets, indices, values, upstream = saved_with_weight(ctx)
        x = trusted_batch(offsets, indices, values, ctx.shape)
        like_weight = materialized(like_weight)
        of_values = of_upstream = None
        if ctx.needs_input_grad[0]:
            of_values = _values_gradient(x, upstream, like_weight, ctx.options, route)
        if ctx.needs_input_grad[1]:
            of_upstream = gradient_product(x, like_weight, ctx.options, route)
        return of_values, of_upstream, None, None


class _ValuesGradient(Function):
    @staticmethod
    def forward(
        ctx: Any, upstream: Tensor, weight: Tensor, x: SparseBatch, options: Options
    ) -> Tensor:
        _save(ctx, x, upstream, weight, options)
        return native.values_gradient(x, upstream, weight, options.alpha)

    @staticmethod
    @never_entered_by_compiler
    def backward(ctx: Any, like_values: Tensor) -> tuple[Tensor | None, ...]:
        route = choose_route(like_values, is_backward=True)
        offsets, indices, upstream, weight = saved_with_weight(ctx)
        x = trusted_batch(offsets, indices, materialized(like_values), ctx.shape)
        of_upstream = of_weight = None
        if ctx.needs_input_grad[0]:
            of_upstream = gradient_product(x, weight, ctx.options, route)
        if ctx.needs_input_grad[1]:
            of_weight = weight_gradient(x, upstream, ctx.options, route)
        return of_upstream, of_weight, None, None
