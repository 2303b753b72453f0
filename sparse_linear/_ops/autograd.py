"""Differentiation of `x @ weight`.

The product and its two gradients are each linear in both arguments, and the gradients of any one
of the three are the other two. So three Functions that call one another give every order.
"""

from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, is_grad_enabled

from sparse_linear._batch.batch import trusted_batch
from sparse_linear._core.arguments import ORDINARY_TYPES, Batch, Csr, RowSparse
from sparse_linear._core.kernels import (
    CpuKernels,
    NativeKernels,
    in_graphs,
    kernels_for,
    traced_kernels,
)
from sparse_linear._core.native import cpu_module
from sparse_linear._core.private import (
    Function,
    any_requires_grad,
    direct_apply,
    is_zero_tensor,
    never_entered_by_compiler,
    not_compiled,
    subclasses_ignored,
    version_of,
)
from sparse_linear._core.reference import REFERENCE, Kernels, valid_entries
from sparse_linear._core.slots import Slot, current_rows, memory_of, slot_of, slots
from sparse_linear._ops.accumulation import MakeSummable
from sparse_linear._ops.gradient import FactoredGradient
from sparse_linear._ops.rows import as_gradient
from sparse_linear._ops.terms import is_better_summed, terms_of, terms_of_copy

Form: TypeAlias = Literal["dense", "coo", "factored"]  # that of a weight's gradient
Options: TypeAlias = tuple[float, Form]  # with alpha


def product(
    kernels: Kernels,
    x: Batch,
    weight: Tensor,
    bias: Tensor | None,
    alpha: float,
    beta: float,
    sparse_grad: bool,
    slot: Slot | None,
    owns: bool = False,
) -> Tensor:
    """`owns` says that no other code has the batch's arrays."""
    is_recorded = is_grad_enabled() and any_requires_grad(bias, weight, x.values)
    if is_recorded and getattr(x, "_borrows", False):
        x, owns = kept_safe(kernels, x, x.values, weight), True
    memory = weight if slot is None else slot.updater.current_rows(weight, x.indices, is_recorded)
    if not is_recorded:
        return kernels.forward(x, memory, bias, alpha, beta)
    options = alpha, form_for(weight, slot, sparse_grad)
    # Native kernels refuse a dead wrapper, which would otherwise take the gradient.
    apply = _apply_product if isinstance(kernels, NativeKernels) else _Product.apply
    return apply(x.values, weight, bias, (kernels, x, memory, beta, options, owns))


@not_compiled
def eager_product(
    x: Batch, weight: Tensor, bias: Tensor | None, alpha: float, beta: float, sparse_grad: bool
) -> Tensor:
    kernels = kernels_for(memory_of(weight), x.values, bias)
    return product(kernels, x, weight, bias, alpha, beta, sparse_grad, slot_of(weight))


def must_leave_graph(traced: Kernels, sparse_grad: bool, weight: Tensor) -> bool:
    """A compiled graph can give only a dense gradient."""
    if traced is REFERENCE or traced is not in_graphs["compile"] or not is_grad_enabled():
        return False
    return weight.requires_grad and (sparse_grad or traced.may_break_for(weight))  # type: ignore[attr-defined]


def form_for(weight: Tensor, slot: Slot | None, sparse_grad: bool) -> Form:
    if slot is None:  # most derivatives refuse a sparse gradient, so a computed weight gets none
        return "coo" if sparse_grad and weight.is_leaf else "dense"
    slot.gets_rows = True
    return "coo" if sparse_grad else "factored"


def needs_graph(*tensors: Tensor | None) -> bool:
    if is_grad_enabled():
        with subclasses_ignored():
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    return True
    return False


def kept_safe(kernels: Kernels, x: Batch, *inputs: Tensor | None) -> Batch:
    """A borrowed array may change before the backward pass, and autograd would not see that."""
    if not (x._borrows and needs_graph(*inputs)):
        return x
    offsets, indices, values = kernels.copies(x)
    return trusted_batch(offsets, indices, values, x.shape)


def save(
    ctx: Any, x: Batch, first: Tensor, second: Tensor, options: Any, *others: Tensor | None
) -> None:
    """Keeps each factor only if the other, an input in the same order, needs a gradient."""
    wants_first, wants_second = ctx.needs_input_grad[:2]
    tensors = (x.offsets, x.indices, *others, first if wants_second else None)
    ctx.shape, ctx.options, ctx.kept = x.shape, options, None
    if wants_first and id(second) in slots:
        # Hooks for checkpointing and offloading read what is saved, which would end a deferral.
        ctx.kept = second, version_of(second)
        ctx.save_for_backward(*tensors)
    else:
        ctx.save_for_backward(*tensors, second if wants_first else None)


def saved(ctx: Any) -> tuple[Any, ...]:
    if ctx.kept is None:
        return ctx.saved_tensors  # type: ignore[no-any-return]
    weight, version = ctx.kept
    if version_of(weight) != version:
        raise RuntimeError(
            f"a weight of shape {tuple(weight.shape)}, which is needed for gradient computation, "
            "has been modified by an inplace operation. Call backward() before step()."
        )
    return *ctx.saved_tensors, weight


def materialized(upstream: Tensor) -> Tensor:
    """Autograd may hand over a sparse tensor, or zeros that have no memory."""
    if upstream.layout is not torch.strided:
        return upstream.to_dense()
    return upstream.clone() if is_zero_tensor(upstream) else upstream


def gradient_product(x: Batch, weight: Tensor, options: Options, traced: Kernels | None) -> Tensor:
    alpha, form = options
    if traced is not None:
        return REFERENCE.forward(x, weight, None, alpha, 0.0)
    return eager_product(x, weight, None, alpha, 0.0, form == "coo")


def weight_gradient(
    x: Batch,
    upstream: Tensor,
    options: Options,
    traced: Kernels | None,
    edge: tuple[Any, int] | None = None,
    is_vector: bool = False,
    owns: bool = False,
    kernels: Kernels | None = None,
) -> Tensor:
    """`edge` is a context, and the weight's place among its inputs. A vector is its one column."""
    alpha, form = options
    is_recorded = is_grad_enabled() and needs_graph(x.values, upstream)
    kernels = kernels or (kernels_for(upstream, x.values) if traced is None else REFERENCE)
    if form != "dense" and traced is None:
        shape = (x.shape[-1],) if is_vector else (x.shape[-1], upstream.shape[-1])
        # A graph cannot wait for the size of a COO tensor.
        is_captured = kernels.has_streams and kernels.is_capturing_onto(_leaf_of(edge))
        if form == "coo" and not is_captured:
            find_rows = _recorded_rows if is_recorded else kernels.sparse_weight_gradient
            gradient, leaf = as_gradient(find_rows(x, upstream, alpha), shape), _leaf_of(edge)
            with subclasses_ignored():
                is_added = leaf is not None and leaf.grad is not None and not is_recorded
            needs_our_sum = is_added or gradient.dtype is torch.float16
            return MakeSummable.apply(gradient) if needs_our_sum else gradient
        is_ordinary = type(upstream) in ORDINARY_TYPES and type(x.values) in ORDINARY_TYPES
        if is_ordinary and not (is_recorded or upstream.is_meta):
            terms = terms_of(x, upstream, alpha, shape, kernels, owns)
            if form == "coo":
                terms.as_rows()  # which adds in the order of an eager step
            return FactoredGradient(terms)
    if traced is None and is_recorded:
        dense = _WeightGradient.apply(x.values, upstream, x, options)
    else:
        dense = kernels.weight_gradient(x, upstream, alpha)
    return dense.squeeze(1) if is_vector else dense


def _is_copied(x: Batch, upstream: Tensor, options: Options, kernels: Kernels) -> bool:
    """Whether the weight's gradient keeps a CPU copy, whose pass can also sum the bias's."""
    is_usual = type(kernels) is CpuKernels and options == (1, "factored")
    return is_usual and not (is_grad_enabled() or is_better_summed(x, upstream))


def _leaf_of(edge: tuple[Any, int] | None) -> Tensor | None:
    return edge and getattr(edge[0].next_functions[edge[1]][0], "variable", None)


def _recorded_rows(x: Batch, upstream: Tensor, alpha: float) -> RowSparse:
    """The dense gradient of the batch without its untouched columns, which is differentiable."""
    valid = valid_entries(x)
    columns = x.indices[valid].long().unique()
    places = torch.where(valid, torch.searchsorted(columns, x.indices.long()), -1)
    compact = Csr(x.offsets, places, x.values, (*x.shape[:-1], len(columns)))
    dense: Options = alpha, "dense"
    return RowSparse(columns[None], _WeightGradient.apply(x.values, upstream, compact, dense))


def _values_gradient(
    x: Batch, upstream: Tensor, weight: Tensor, options: Options, traced: Kernels | None
) -> Tensor:
    if traced is not None:
        return REFERENCE.values_gradient(x, upstream, weight, options[0])
    if needs_graph(upstream, weight):
        return _ValuesGradient.apply(upstream, weight, x, options)
    weight = current_rows(weight, x.indices)
    return kernels_for(upstream, weight).values_gradient(x, upstream, weight, options[0])


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None, rest: Any) -> Tensor:
        kernels, x, memory, beta, options, owns = rest
        save(ctx, x, values, weight, (options, beta, owns, bias is not None and bias.ndim == 1))
        return kernels.forward(x, memory, bias, options[0], beta)  # type: ignore[no-any-return]

    @staticmethod
    @never_entered_by_compiler
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        traced, upstream = traced_kernels(upstream), materialized(upstream)
        offsets, indices, values, weight = saved(ctx)
        x = Csr(offsets, indices, values, ctx.shape)
        kernels = kernels_for(upstream, values) if traced is None else REFERENCE
        options, beta, owns, bias_is_one_row = ctx.options
        wants_values, wants_weight, wants_bias, _ = ctx.needs_input_grad
        of_values = of_weight = of_bias = None
        if wants_values:
            of_values = _values_gradient(x, upstream, weight, options, traced)
        if (
            wants_weight
            and wants_bias
            and bias_is_one_row
            and _is_copied(x, upstream, options, kernels)
        ):
            copy, of_bias = cpu_module.copy_and_sum(upstream, beta)
            terms = terms_of_copy(x, copy, (x.shape[-1], copy.shape[1]), kernels, owns)
            return of_values, FactoredGradient(terms), of_bias, None
        if wants_weight:
            of_weight = weight_gradient(
                x, upstream, options, traced, (ctx, 1), False, owns, kernels
            )
        if wants_bias and not bias_is_one_row:
            of_bias = upstream * beta
        elif wants_bias:
            is_recorded = is_grad_enabled() and upstream.requires_grad
            of_bias = (REFERENCE if is_recorded else kernels).bias_gradient(upstream, beta)
        return of_values, of_weight, of_bias, None


_apply_product = direct_apply(_Product)


class _WeightGradient(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, upstream: Tensor, x: Batch, options: Options) -> Tensor:
        save(ctx, x, values, upstream, options)
        return kernels_for(upstream, values).weight_gradient(x, upstream, options[0])

    @staticmethod
    @never_entered_by_compiler
    def backward(ctx: Any, like_weight: Tensor) -> tuple[Tensor | None, ...]:
        traced, like_weight = traced_kernels(like_weight), materialized(like_weight)
        offsets, indices, values, upstream = saved(ctx)
        x = Csr(offsets, indices, values, ctx.shape)
        of_values = of_upstream = None
        if ctx.needs_input_grad[0]:
            of_values = _values_gradient(x, upstream, like_weight, ctx.options, traced)
        if ctx.needs_input_grad[1]:
            of_upstream = gradient_product(x, like_weight, ctx.options, traced)
        return of_values, of_upstream, None, None


class _ValuesGradient(Function):
    @staticmethod
    def forward(ctx: Any, upstream: Tensor, weight: Tensor, x: Batch, options: Options) -> Tensor:
        save(ctx, x, upstream, weight, options)
        weight = current_rows(weight, x.indices)
        return kernels_for(upstream, weight).values_gradient(x, upstream, weight, options[0])

    @staticmethod
    @never_entered_by_compiler
    def backward(ctx: Any, like_values: Tensor) -> tuple[Tensor | None, ...]:
        traced = traced_kernels(like_values)
        offsets, indices, upstream, weight = saved(ctx)
        x = Csr(offsets, indices, materialized(like_values), ctx.shape)
        of_upstream = of_weight = None
        if ctx.needs_input_grad[0]:
            of_upstream = gradient_product(x, weight, ctx.options, traced)
        if ctx.needs_input_grad[1]:
            of_weight = weight_gradient(x, upstream, ctx.options, traced)
        return of_upstream, of_weight, None, None
