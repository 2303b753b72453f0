"""Cross entropy and binary cross entropy, exact or sampled.

Each is a function of the targets' logits and of one total, for each row, over the other classes.
Sampling changes only that total: the drawn classes estimate it, and no target is counted in it.
"""

import functools
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparse_linear._core.coordinates import add_up
from sparse_linear._core.private import not_compiled
from sparse_linear._core.reference import widened
from sparse_linear._core.validation import check_extent
from sparse_linear._layers.base import Layer
from sparse_linear._ops.checks import autocast_type
from sparse_linear._sampled.estimates import sampled_terms, weighted_logsumexp
from sparse_linear._sampled.exact import Terms, Total, exact_terms
from sparse_linear._sampled.negatives import draw, table_of
from sparse_linear._sampled.operands import eager_operands
from sparse_linear._sampled.targets import checked_targets


def _cross_entropy(terms: Terms, values: Tensor, rows: Tensor) -> Tensor:
    logits, others = terms
    sum_rows = functools.partial(add_up, slots=rows, count=len(others))
    largest = others.detach().scatter_reduce(0, rows, logits.detach(), "amax")
    shifted = logits - largest.index_select(0, rows)
    log_sums = (sum_rows(shifted.exp()) + (others - largest).exp()).log()
    # Picking a sum for each target would add up its gradient with atomics, on some device.
    return sum_rows(values) * log_sums - sum_rows(values * shifted)


_each_binary = functools.partial(functional.binary_cross_entropy_with_logits, reduction="none")


def _softplus(logits: Tensor) -> Tensor:
    """The default threshold is too coarse for float64."""
    return functional.softplus(logits, threshold=40)


_LOG_SUM_EXP = Total(
    of=lambda logits: logits.logsumexp(1),
    join=torch.logaddexp,
    slopes=lambda logits, total: (logits - total).exp(),
    estimate=weighted_logsumexp,
)
_SUM_OF_SOFTPLUS = Total(
    of=lambda logits: _softplus(logits).sum(1),
    join=torch.add,
    slopes=lambda logits, _: logits.sigmoid(),
    estimate=lambda logits, weights: (_softplus(logits) * weights).sum(1),
)


@not_compiled
def loss_of(
    layer: Layer,
    h: Tensor,
    targets: Any,
    negatives: int | None,
    frequencies: Any,
    reduction: str,
    pos_weight: Any = None,
    *,
    is_binary: bool,
) -> Tensor:
    if negatives is not None:
        layer._check_wrapper()
    way_out = "Compute the loss from head(h) or head(h, at)."
    operands = eager_operands(layer, h, "a loss of SampledLinear", way_out)
    *leading, classes = operands.shape
    is_dense = is_binary and reduction == "none"
    negatives = _checked_options(negatives, reduction, classes, is_dense)
    table = None if frequencies is None else table_of(frequencies, classes)
    matrix, kept = checked_targets(targets, operands, is_binary)
    pos_weight = _checked_pos_weight(pos_weight, classes, matrix.values)
    h = operands.h
    operands = operands._replace(h=h if kept is None else h.index_select(0, kept))
    dtype = h.dtype if autocast_type(h) is None else torch.float32

    if is_dense:
        logits = widened(functional.linear(*operands[:3]))
        each = _each_binary(logits, matrix.to_dense(), pos_weight=pos_weight)
        return _with_ignored_rows(each, kept, len(h)).view(operands.shape).to(dtype)
    rows, total = matrix._rows(), _SUM_OF_SOFTPLUS if is_binary else _LOG_SUM_EXP
    if negatives is None:
        terms = exact_terms(operands, matrix, total)
    else:
        drawn = draw(negatives, classes, table)
        terms = sampled_terms(operands, matrix, rows, drawn, total, layer.sparse_grad)
    if is_binary:
        weights = None if pos_weight is None else pos_weight.index_select(0, matrix.indices)
        each = _each_binary(terms.of_targets, matrix.values, pos_weight=weights)
        losses = terms.of_others + add_up(each, rows, len(terms.of_others))
    else:
        losses = _cross_entropy(terms, matrix.values, rows)
    if reduction == "none":
        return _with_ignored_rows(losses, kept, len(h)).view(leading).to(dtype)
    if reduction == "sum":
        return losses.sum().to(dtype)
    return (losses.mean() / (classes if is_binary else 1)).to(dtype)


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


def _with_ignored_rows(losses: Tensor, kept: Tensor | None, count: int) -> Tensor:
    if kept is None:
        return losses
    return losses.new_zeros(count, *losses.shape[1:]).index_copy(0, kept, losses)


def _checked_options(negatives: Any, reduction: str, classes: int, is_dense: bool) -> int | None:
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
    if is_dense:
        raise ValueError(
            "reduction='none' gives a binary loss for every class, which sampling does not "
            "compute. Use 'mean' or 'sum', or negatives=None."
        )
    return count
