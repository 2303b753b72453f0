"""Cross entropy and binary cross entropy, exact or sampled.

Each is a function of the targets' logits and of one total, for each row, over the other classes.
Sampling changes only that total: the drawn classes estimate it, and no target is counted in it.
"""

import functools
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sparse_linear._core.coordinates import add_up
from sparse_linear._core.private import not_compiled
from sparse_linear._core.validation import check_extent
from sparse_linear._layers.base import Layer
from sparse_linear._ops.checks import autocast_type
from sparse_linear._sampled.estimates import Estimate, sampled_terms, weighted_logsumexp
from sparse_linear._sampled.exact import Terms, Total, exact_terms
from sparse_linear._sampled.negatives import draw, table_of
from sparse_linear._sampled.operands import eager_operands
from sparse_linear._sampled.targets import Targets, checked_targets
from sparse_linear._sampled.tiles import widened


class Loss(NamedTuple):
    total: Total
    estimate: Estimate
    of_rows: Callable[..., Tensor]  # from the targets' values and rows
    is_of_each_class: bool


def _cross_entropy(terms: Terms, values: Tensor, rows: Tensor) -> Tensor:
    logits, others = terms
    sum_rows = functools.partial(add_up, slots=rows, count=len(others))
    largest = others.detach().scatter_reduce(0, rows, logits.detach(), "amax")
    shifted = logits - largest.index_select(0, rows)
    log_sums = (sum_rows(shifted.exp()) + (others - largest).exp()).log()
    # Picking a sum for each target would add up its gradient with atomics, on some device.
    return sum_rows(values) * log_sums - sum_rows(values * shifted)


def _binary_cross_entropy(
    terms: Terms, values: Tensor, rows: Tensor, pos_weight: Tensor | None = None
) -> Tensor:
    logits, others = terms
    return others + add_up(_each_binary(logits, values, pos_weight=pos_weight), rows, len(others))


_each_binary = functools.partial(functional.binary_cross_entropy_with_logits, reduction="none")


def _softplus(logits: Tensor) -> Tensor:
    """The default threshold is too coarse for float64."""
    return functional.softplus(logits, threshold=40)


CROSS_ENTROPY = Loss(
    Total(
        lambda logits: logits.logsumexp(1),
        torch.logaddexp,
        lambda logits, total: (logits - total).exp(),
    ),
    weighted_logsumexp,
    _cross_entropy,
    is_of_each_class=False,
)
BINARY_CROSS_ENTROPY = Loss(
    Total(lambda logits: _softplus(logits).sum(1), torch.add, lambda logits, _: logits.sigmoid()),
    lambda logits, weights: (_softplus(logits) * weights).sum(1),
    _binary_cross_entropy,
    is_of_each_class=True,
)


@not_compiled
def loss_of(
    loss: Loss,
    layer: Layer,
    h: Tensor,
    given_targets: Any,
    negatives: int | None,
    frequencies: Any,
    reduction: str,
    pos_weight: Any = None,
) -> Tensor:
    if negatives is not None:
        layer._check_wrapper()
    way_out = "Compute the loss from head(h) or head(h, at)."
    operands = eager_operands(layer, h, "a loss of SampledLinear", way_out)
    *leading, classes = operands.shape
    negatives = _checked_options(loss, negatives, reduction, classes)
    table = None if frequencies is None else table_of(frequencies, classes)
    targets = checked_targets(given_targets, operands, is_binary=loss.is_of_each_class)
    h = operands.h
    operands = operands._replace(h=h if targets.kept is None else h.index_select(0, targets.kept))
    dtype = h.dtype if autocast_type(h) is None else torch.float32

    matrix = targets.matrix
    pos_weight = _checked_pos_weight(pos_weight, classes, matrix.values)
    if loss.is_of_each_class and reduction == "none":
        logits = widened(functional.linear(*operands[:3]))
        each = _each_binary(logits, matrix.to_dense(), pos_weight=pos_weight)
        return _with_ignored_rows(each, targets, len(h)).view(operands.shape).to(dtype)
    rows = matrix._rows()
    if negatives is None:
        terms = exact_terms(operands, matrix, loss.total)
    else:
        drawn = draw(negatives, classes, table)
        terms = sampled_terms(operands, matrix, rows, drawn, loss.estimate, layer.sparse_grad)
    of_targets = () if pos_weight is None else (pos_weight.index_select(0, matrix.indices),)
    losses = loss.of_rows(terms, matrix.values, rows, *of_targets)
    if reduction == "none":
        return _with_ignored_rows(losses, targets, len(h)).view(leading).to(dtype)
    if reduction == "sum":
        return losses.sum().to(dtype)
    return (losses.mean() / (classes if loss.is_of_each_class else 1)).to(dtype)


def _checked_pos_weight(given: Any, classes: int, like: Tensor) -> Tensor | None:
    if given is None:
        return None
    if not isinstance(given, Tensor | Real):
        raise TypeError(
            "pos_weight must be a number, or a tensor in the order of the classes, but is "
            f"{type(given).__name__}"
        )
    weights = torch.as_tensor(given, dtype=like.dtype, device=like.device)
    if weights.shape not in ((), (1,), (classes,)):
        raise ValueError(
            f"pos_weight must be one number or one for each of the {classes:,} classes, but has "
            f"shape {tuple(weights.shape)}"
        )
    return weights.expand(classes)


def _with_ignored_rows(losses: Tensor, targets: Targets, count: int) -> Tensor:
    if targets.kept is None:
        return losses
    return losses.new_zeros(count, *losses.shape[1:]).index_copy(0, targets.kept, losses)


def _checked_options(loss: Loss, negatives: Any, reduction: str, classes: int) -> int | None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', but is {reduction!r}")
    if classes == 0:
        raise ValueError("a loss needs at least one class, but out_features is 0")
    if negatives is None:
        return None
    if isinstance(negatives, bool) or not isinstance(negatives, Integral):
        raise TypeError(
            f"negatives must be the number of classes to draw, or None, but is {negatives!r}"
        )
    if (count := int(negatives)) < 1:
        raise ValueError(
            f"negatives must be at least 1, or None to use every class, but is {count}"
        )
    check_extent(count, "negatives")
    if loss.is_of_each_class and reduction == "none":
        raise ValueError(
            "reduction='none' gives a binary loss for every class, which sampling does not "
            "compute. Use 'mean' or 'sum', or negatives=None."
        )
    return count
