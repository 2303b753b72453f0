"""The arguments of the kernels. csrc/bindings/operations.h reads them by position."""

from typing import NamedTuple

import torch
from torch import Tensor

WEIGHT_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Rule(NamedTuple):
    """One step of SGD, Adagrad or Adam, which differ only in these and in the moments kept."""

    rate: float
    sign: float  # -1 to maximize
    decay: float = 0.0  # this much of the weight joins the gradient
    shrink: float = 1.0  # the weight is multiplied by this
    first_keep: float = 0.0
    first_gain: float = 1.0
    second_keep: float = 1.0
    second_gain: float = 1.0
    eps: float = 0.0
    nesterov: bool = False


class WeightAndMoments(NamedTuple):
    """A contiguous matrix and its moments, which are float32 if it is a 16-bit type."""

    weight: Tensor
    first: Tensor | None = None
    second: Tensor | None = None
    largest: Tensor | None = None


class RowSparse(NamedTuple):
    """The rows of a gradient that may not be zero."""

    row_ids: Tensor  # int64, distinct and ascending
    values: Tensor

    def to_coo(self, shape: tuple[int, ...]) -> Tensor:
        return torch.sparse_coo_tensor(
            self.row_ids.unsqueeze(0), self.values, shape, is_coalesced=True, check_invariants=False
        )


class MissedSteps(NamedTuple):
    """A row with stamp `s < steps` has missed the steps since, which amount to `drifts[s]`."""

    stamps: Tensor
    drifts: Tensor
    steps: int
