"""When a step's drift can be put off, and when that is worth while."""

import torch
from torch import Tensor

from sparse_linear._backends import ORDINARY_TYPES
from sparse_linear._backends.arguments import Rule, WeightAndMoments

# Costs in bytes of a full pass, measured on a CPU. A deferred row is visited twice, out of order.
_COST_OF_A_STEP = 512 << 10
_COST_OF_A_ROW = 384
_COST_OF_A_BYTE = 2.5


def has_a_deferrable_form(weight: Tensor) -> bool:
    is_matrix = type(weight) in ORDINARY_TYPES and weight.dim() == 2 and weight.is_contiguous()
    is_in_memory = not (weight.is_meta or weight.is_neg())
    return is_matrix and is_in_memory and weight.dtype in (torch.float32, torch.float64)


def can_defer(tensors: WeightAndMoments, rule: Rule) -> bool:
    """Whether there is drift, and the history can follow it."""
    is_followed = rule.can_be_deferred() and tensors.largest is None
    return is_followed and has_a_deferrable_form(tensors.weight)


def is_cheaper_to_defer(weight: Tensor, touched: int, is_deferring: bool) -> bool:
    row_bytes = weight.shape[1] * weight.element_size()
    cost = _COST_OF_A_STEP + touched * (_COST_OF_A_ROW + _COST_OF_A_BYTE * row_bytes)
    # To stop deferring takes a pass of its own.
    return cost < weight.nbytes * (1.5 if is_deferring else 1)


def steps_between_watches(weight: Tensor) -> int:
    """Guarding a weight only to see who uses it should cost a few percent of the full passes."""
    return 16 * _COST_OF_A_STEP // max(weight.nbytes, _COST_OF_A_STEP)
