"""When a step's drift can be put off, and when that is worth while."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_linear._core import streams
from sparse_linear._core.arguments import ORDINARY_TYPES
from sparse_linear._core.native import HAS_KERNELS


class _Costs(NamedTuple):
    """In bytes of a full pass. A deferred row is visited twice, out of order."""

    of_a_step: int
    of_a_row: int
    of_a_byte: float


_CPU_COSTS = _Costs(512 << 10, 384, 2.5)  # measured
# Estimated, not measured. Two more launches and a copy take about 30 us, in which Adam's full pass
# covers 16 MB of a weight at 3 TB/s. A row costs at least one 32-byte sector on each visit.
_GPU_COSTS = _Costs(16 << 20, 64, 2.5)


def can_be_deferred(weight: Tensor) -> bool:
    has_rows = type(weight) in ORDINARY_TYPES and weight.dim() in (1, 2) and weight.is_contiguous()
    is_in_memory = HAS_KERNELS and not (weight.is_meta or weight.is_neg())
    is_wide = weight.dtype in (torch.float32, torch.float64)
    return has_rows and is_in_memory and is_wide and most_touched_rows(weight, False) > 0


def most_touched_rows(weight: Tensor, is_deferring: bool) -> float:
    """Deferring is cheaper for a step that touches fewer. To stop takes a pass of its own."""
    of_a_step, of_a_row, of_a_byte = _GPU_COSTS if streams.is_on_gpu(weight) else _CPU_COSTS
    row_bytes = math.prod(weight.shape[1:]) * weight.element_size()
    allowed = weight.nbytes * (1.5 if is_deferring else 1)
    return (allowed - of_a_step) / (of_a_row + of_a_byte * row_bytes)
