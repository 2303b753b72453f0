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
    if _needs_graph(bias, x.values, weight):
        if options.sparse_grad and (state := state_of(weight)) is not None:
            state.expects_sparse_gradient = True
        elif options.sparse_grad and not takes_sparse_gradient(weight):
            options = options._replace(sparse_grad=False)
        return _apply_product(x.values, weight, bias, x, beta, options)
    return native.forward(x, weight, bias, options.alpha, beta)


_outside_the_graph = not_compiled(product)


def _gradient_product(x: SparseBatch, weight: Tensor, options: Options, route: Route) -> Tensor:
    if route is not Route.NATIVE:
        return REFERENCE.forward(x, weight, None, options.alpha, 0.0)
    return product(x, weight, None, 0.0, options)


def _weight_gradient(x: SparseBatch, upstream: Tensor, options: Options, route: Route) -> Tensor:
    if route is not Route.NATIVE:
        return REFERENCE.weight_gradient(x, upstream, options.alpha)
    is_recorded = _needs_graph(x.values, upstream)
    if not options.sparse_grad:
        if is_recorded:
            return _WeightGradient.apply(x.values, upstream, x, options)
        return backend_for(upstream, x.values).weight_gradient(x, upstream, options.alpha)

    rows = (_recorded_rows if is_recorded else touched_rows)(x, upstream, options.alpha)
    return summable(as_gradient(rows, (x.shape[-1], upstream.shape[-1])))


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
    if _needs_graph(upstream, weight):
        return _ValuesGradient.apply(upstream, weight, x, options)
    return native.values_gradient(x, upstream, weight, options.alpha)


def _bias_gradient(upstream: Tensor, beta: float, route: Route) -> Tensor:
    differentiable = route is not Route.NATIVE or _needs_graph(upstream)
    return (REFERENCE if differentiable else backend_for(upstream)).bias_gradient(upstream, beta)


def _needs_graph(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _save(ctx: Any, x: SparseBatch, first: Tensor, second: Tensor, options: Options) -> None:
    """Keeps each factor only if the other, an input in the same order, needs a gradient."""
    wants_first, wants_second = ctx.needs_input_grad[:2]
    kept = (first if wants_second else None, second if wants_first else None)
    ctx.save_for_backward(x.offsets, x.indices, *kept)
    ctx.shape, ctx.options = x.shape, options


def _materialized(upstream: Tensor) -> Tensor:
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
        offsets, indices, values, weight = ctx.saved_tensors
        x, upstream = trusted_batch(offsets, indices, values, ctx.shape), _materialized(upstream)
        of_values = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            of_values = _values_gradient(x, upstream, weight, ctx.options, route)
        if ctx.needs_input_grad[1]:
            of_weight = _weight_gradient(x, upstream, ctx.options, route)
            if _streams.is_on_gpu(upstream) and of_weight.is_sparse:
                leaf = getattr(ctx.next_functions[1][0], "variable", None)
                if leaf is not None:
                    accumulation.before_adding(of_weight, leaf)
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
        offsets, indices, values, upstream = ctx.saved_tensors
        x = trusted_batch(offsets, indices, values, ctx.shape)
        like_weight = _materialized(like_weight)
        of_values = of_upstream = None
        if ctx.needs_input_grad[0]:
            of_values = _values_gradient(x, upstream, like_weight, ctx.options, route)
        if ctx.needs_input_grad[1]:
            of_upstream = _gradient_product(x, like_weight, ctx.options, route)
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
        offsets, indices, upstream, weight = ctx.saved_tensors
        x = trusted_batch(offsets, indices, _materialized(like_values), ctx.shape)
        of_upstream = of_weight = None
        if ctx.needs_input_grad[0]:
            of_upstream = _gradient_product(x, weight, ctx.options, route)
        if ctx.needs_input_grad[1]:
            of_weight = _weight_gradient(x, upstream, ctx.options, route)
        return of_upstream, of_weight, None, None
