"""When a step's drift can be put off, and when that is worth while."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_linear import _streams
from sparse_linear._backends import ORDINARY_TYPES
from sparse_linear._backends.arguments import Rule, WeightAndMoments
from sparse_linear._native import HAS_KERNELS


class _Costs(NamedTuple):
    """In bytes of a full pass. A deferred row is visited twice, out of order."""

    of_a_step: int
    of_a_row: int
    of_a_byte: float


_CPU_COSTS = _Costs(512 << 10, 384, 2.5)  # measured
# Estimated, not measured. Two more launches and a copy take about 30 us, in which Adam's full pass
# covers 16 MB of a weight at 3 TB/s. A row costs at least one 32-byte sector on each visit.
_GPU_COSTS = _Costs(16 << 20, 64, 2.5)


def _costs(weight: Tensor) -> _Costs:
    return _GPU_COSTS if _streams.is_on_gpu(weight) else _CPU_COSTS


def has_a_deferrable_form(weight: Tensor) -> bool:
    has_rows = type(weight) in ORDINARY_TYPES and weight.dim() in (1, 2) and weight.is_contiguous()
    is_in_memory = not (weight.is_meta or weight.is_neg())
    return has_rows and is_in_memory and weight.dtype in (torch.float32, torch.float64)


def can_defer(tensors: WeightAndMoments, rule: Rule) -> bool:
    """Whether there is drift, and the history can follow it."""
    is_followed = HAS_KERNELS and rule.can_be_deferred() and tensors.largest is None
    return is_followed and has_a_deferrable_form(tensors.weight)


def is_cheaper_to_defer(weight: Tensor, touched: int, is_deferring: bool) -> bool:
    row_bytes = math.prod(weight.shape[1:]) * weight.element_size()
    of_a_step, of_a_row, of_a_byte = _costs(weight)
    cost = of_a_step + touched * (of_a_row + of_a_byte * row_bytes)
    # To stop deferring takes a pass of its own.
    return cost < weight.nbytes * (1.5 if is_deferring else 1)


def steps_between_watches(weight: Tensor) -> int:
    """Guarding a weight only to see who uses it should cost a few percent of the full passes."""
    of_a_step = _costs(weight).of_a_step
    return 16 * of_a_step // max(weight.nbytes, of_a_step)
