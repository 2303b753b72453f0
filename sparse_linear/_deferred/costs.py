"""When a step's drift can be put off, and when that is worth while."""

import math
from typing import Any

import torch
from torch import Tensor

from sparse_linear._core import streams
from sparse_linear._core.arguments import ORDINARY_TYPES, WEIGHT_TYPES, is_aligned, is_packed
from sparse_linear._core.native import HAS_KERNELS

# In bytes of a full pass: of a step, of a row, and of each of its bytes. A deferred row is visited
# twice, out of order.
_CPU_COSTS = (512 << 10, 384, 2.5)  # measured
# Estimated, not measured. Two more launches and a copy take about 30 us, in which Adam's full pass
# covers 16 MB of a weight at 3 TB/s. A row costs at least one 32-byte sector on each visit.
_GPU_COSTS = (16 << 20, 64, 2.5)

LENT = "a mapped file or NumPy lends its memory, until you set weight.data = weight.data.clone()"


def is_worth_deferring(weight: Tensor) -> bool:
    is_in_memory = HAS_KERNELS and type(weight) in ORDINARY_TYPES and not weight.is_meta
    is_real = weight.dtype in WEIGHT_TYPES and weight.layout == torch.strided
    return is_in_memory and is_real and most_touched_rows(weight, False) > 0


def why_unfit(weight: Tensor) -> str | None:
    if weight.dtype not in (torch.float32, torch.float64):
        return f"it is {weight.dtype}, and not float32 or float64"
    if not is_aligned(weight):
        return LENT
    has_rows = weight.dim() in (1, 2) and is_packed(weight)
    return None if has_rows else "it is not a contiguous matrix or vector"


def always_drifts(rule: Any) -> bool:
    """If not, its step visits only the touched rows anyway. FTRL drifts on its first step alone."""
    return rule.has_drift() and hasattr(rule, "decay")


def why_not_followed(rule: Any) -> str:
    if getattr(rule, "decay", 0) != 0:
        return "its weight decay is coupled, and not that of AdamW or SGD"
    return "eps is near 0, beta2 is at most 0.5, or lr * weight_decay is at least 1"


def most_touched_rows(weight: Tensor, is_deferring: bool) -> float:
    """Deferring is cheaper for a step that touches fewer. To stop takes a pass of its own."""
    of_a_step, of_a_row, of_a_byte = _GPU_COSTS if streams.is_on_gpu(weight) else _CPU_COSTS
    row_bytes = math.prod(weight.shape[1:]) * weight.element_size()
    allowed = weight.nbytes * (1.5 if is_deferring else 1)
    return (allowed - of_a_step) / (of_a_row + of_a_byte * row_bytes)
