"""Sums over every class, a tile at a time. The backward pass computes each tile again."""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from sparse_linear._batch import SparseBatch
from sparse_linear._core.kernels import traced_kernels
from sparse_linear._core.private import never_entered_by_compiler
from sparse_linear._core.reference import widened
from sparse_linear._ops.autograd import materialized
from sparse_linear._sampled.operands import Operands
from sparse_linear._sampled.tiles import Tile, logits_of, tiled

_Bands: TypeAlias = list[list[Tile]]


class Total(NamedTuple):
    """How a loss sums up the classes of a row that are not its targets."""

    of: Callable[[Tensor], Tensor]  # some logits of each row
    join: Callable[[Tensor, Tensor], Tensor]  # the totals of two sets of classes
    slopes: Callable[[Tensor, Tensor], Tensor]  # of the whole total, from logits and that total
    # From the drawn logits, which it may change, and their weights.
    estimate: Callable[[Tensor, Tensor], Tensor]


class Terms(NamedTuple):
    """All that a loss needs of the logits, in at least float32."""

    of_targets: Tensor  # a logit for each stored entry
    of_others: Tensor  # a total for each row


def left_out(like: Tensor) -> Tensor:
    """A logit that adds nothing to a total. A row of -inf would have NaN for its gradient."""
    return like.new_full((), torch.finfo(like.dtype).min)


def exact_terms(operands: Operands, targets: SparseBatch, total: Total) -> Terms:
    h, weight, bias, _, dtype = operands
    is_native = traced_kernels() is None
    compute = _Exact.apply if is_native else _compute  # a transform needs to see each step
    return Terms(*compute(h, weight, bias, dtype, tiled(targets), total))


def _compute(
    h: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, bands: _Bands, total: Total
) -> tuple[Tensor, Tensor]:
    of_targets, of_others = None, []
    for band in bands:
        so_far = None
        for tile in band:
            logits = logits_of(tile, h, weight, bias, dtype)
            if of_targets is None:  # a piece kept from each tile would fragment the heap
                of_targets = logits.new_zeros(sum(len(each.entries) for each in chain(*bands)))
            of_targets[tile.entries] = logits[tile.places]
            part = total.of(logits.index_put_(tile.places, left_out(logits)))
            so_far = part if so_far is None else total.join(so_far, part)
        assert so_far is not None
        of_others.append(so_far)
    assert of_targets is not None
    return of_targets, torch.cat(of_others)


class _Exact(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, h: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
    ) -> tuple[Tensor, Tensor]:
        of_targets, of_others = _compute(h, weight, bias, *rest)
        ctx.save_for_backward(h, weight, bias, of_others)
        ctx.rest = rest
        return of_targets, of_others

    @staticmethod
    @never_entered_by_compiler
    def backward(ctx: Any, of_targets: Tensor, of_others: Tensor) -> tuple[Tensor | None, ...]:
        """In differentiable operations, which gives the higher orders."""
        *inputs, totals = ctx.saved_tensors
        (h, weight, bias), (dtype, bands, total) = inputs, ctx.rest
        of_targets, of_others = materialized(of_targets), materialized(of_others)
        of_h, of_weight, of_bias = sums = [
            of_others.new_zeros(tensor.shape) if is_wanted else None
            for tensor, is_wanted in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        with torch.autocast(h.device.type, enabled=False):
            for tile in chain(*bands):
                rows, classes = tile.rows, tile.classes
                logits = logits_of(tile, h, weight, bias, dtype)
                logits.index_put_(tile.places, left_out(logits))
                slopes = total.slopes(logits, totals[rows, None]) * of_others[rows, None]
                slopes.index_put_(tile.places, of_targets[tile.entries])
                narrow = slopes.to(dtype)
                if of_h is not None:
                    of_h[rows] += widened(narrow @ weight[classes].to(dtype))
                if of_weight is not None:
                    of_weight[classes] += widened(narrow.T @ h[rows].to(dtype))
                if of_bias is not None:
                    of_bias[classes] += slopes.sum(0)
        return *(None if each is None else each.to(h.dtype) for each in sums), None, None, None
