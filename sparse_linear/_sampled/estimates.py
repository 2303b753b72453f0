"""Estimates a total over every class from the drawn ones."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparse_linear._batch import SparseBatch
from sparse_linear._core.kernels import traced_kernels
from sparse_linear._core.private import Function, never_entered_by_compiler
from sparse_linear._core.reference import widened
from sparse_linear._sampled.addmm import chosen
from sparse_linear._sampled.exact import Terms, Total, left_out
from sparse_linear._sampled.negatives import Draw
from sparse_linear._sampled.operands import Operands

_CLASSES_FOR_A_SEARCH = 32  # filling this many places of a table costs about one binary search


def sampled_terms(
    operands: Operands,
    targets: SparseBatch,
    rows: Tensor,
    drawn: Draw,
    total: Total,
    sparse_grad: bool,
) -> Terms:
    """`rows` has the row of each target."""
    classes = drawn.classes.to(targets.device)
    of_targets, weight, bias = chosen(operands, targets, classes, sparse_grad)
    assert weight is not None
    if bias is not None:  # every drawn class may have been ruled out with -inf
        bias = bias.clamp(min=torch.finfo(operands.dtype).min)
    logits = widened(functional.linear(operands.h, weight, bias))
    hits, slots = _drawn_targets(targets, classes)
    with torch.no_grad():  # a total has no slope at such a logit
        logits.index_put_((rows.index_select(0, hits), slots), left_out(logits))
    weights = drawn.weights.to(logits.dtype).to(logits.device)
    return Terms(widened(of_targets), total.estimate(logits, weights))


def _drawn_targets(targets: SparseBatch, classes: Tensor) -> tuple[Tensor, Tensor]:
    """The entries whose class was drawn, and its place among those."""
    columns, count = targets.indices, len(classes)
    if targets.shape[1] <= _CLASSES_FOR_A_SEARCH * targets.nnz:
        places = classes.new_full(targets.shape[1:], -1)
        places.index_copy_(0, classes, torch.arange(count, device=classes.device))
        slots = places.index_select(0, columns)
        is_drawn = slots >= 0
    else:
        slots = torch.searchsorted(classes, columns.long()).clamp_(max=count - 1)
        is_drawn = classes.index_select(0, slots) == columns
    hits = is_drawn.nonzero()[:, 0]
    return hits, slots.index_select(0, hits)


def weighted_logsumexp(logits: Tensor, weights: Tensor) -> Tensor:
    logits = logits.add_(weights.log())
    return _LogSumExp.apply(logits) if traced_kernels() is None else logits.logsumexp(1)


class _LogSumExp(Function):
    """By softmax, which is one quick kernel and is also the gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        shares = logits.softmax(1)
        ctx.save_for_backward(logits, shares)
        return logits.amax(1) - shares.amax(1).log()

    @staticmethod
    @never_entered_by_compiler
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        logits, shares = ctx.saved_tensors
        slopes: Tensor = logits.softmax(1) if torch.is_grad_enabled() else shares
        return slopes * upstream[:, None]
