"""When a step's drift can be put off, and when that is worth while."""

import torch
from torch import Tensor

from sparse_linear._backends import ORDINARY_TYPES
from sparse_linear._backends.arguments import Rule, WeightAndMoments

# Costs in bytes of a full pass, measured on a CPU. A deferred row is visited twice, out of order.
_COST_OF_A_STEP = 512 << 10
_COST_OF_A_ROW = 384
_COST_OF_A_BYTE = 2.5
_LEAST_EPS = 1e-20


def has_no_drift(tensors: WeightAndMoments, rule: Rule) -> bool:
    """Whether the step leaves a row without a gradient exactly as it is."""
    is_still = rule.decay == 0 and rule.shrink == 1 and tensors.first is None
    return is_still and (
        tensors.second is None or (rule.second_keep == 1 and rule.eps > _LEAST_EPS)
    )


def has_a_deferrable_form(weight: Tensor) -> bool:
    is_matrix = type(weight) in ORDINARY_TYPES and weight.dim() == 2 and weight.is_contiguous()
    return is_matrix and weight.dtype in (torch.float32, torch.float64) and not weight.is_meta


def can_defer(tensors: WeightAndMoments, rule: Rule) -> bool:
    """Whether there is drift, and the history can follow it."""
    if has_no_drift(tensors, rule) or not has_a_deferrable_form(tensors.weight):
        return False
    if tensors.second is None:
        return True
    is_plain_adam = tensors.first is not None and tensors.largest is None and rule.decay == 0
    return is_plain_adam and rule.shrink > 0 and rule.second_keep > 0.5 and rule.eps > _LEAST_EPS


def is_cheaper_to_defer(weight: Tensor, touched: int, is_deferring: bool) -> bool:
    row_bytes = weight.shape[1] * weight.element_size()
    cost = _COST_OF_A_STEP + touched * (_COST_OF_A_ROW + _COST_OF_A_BYTE * row_bytes)
    # To stop deferring takes a pass of its own.
    return cost < weight.nbytes * (1.5 if is_deferring else 1)


def steps_between_watches(weight: Tensor) -> int:
    """Guarding a weight only to see who uses it should cost a few percent of the full passes."""
    return 16 * _COST_OF_A_STEP // max(weight.nbytes, _COST_OF_A_STEP)
