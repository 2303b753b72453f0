"""The arguments of the kernels. csrc/bindings/operations.h reads them by position."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

WEIGHT_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class WeightAndMoments(NamedTuple):
    """A contiguous matrix and its moments, which are float32 if it is a 16-bit type."""

    weight: Tensor
    first: Tensor | None = None
    second: Tensor | None = None
    largest: Tensor | None = None


class RowSparse(NamedTuple):
    """The rows of a gradient that may not be zero."""

    row_ids: Tensor  # int64, distinct and ascending, of shape (1, count) as in a COO tensor
    values: Tensor

    def to_coo(self, shape: tuple[int, ...]) -> Tensor:
        return torch.sparse_coo_tensor(
            self.row_ids, self.values, shape, is_coalesced=True, check_invariants=False
        )


class DenseGradient(NamedTuple):
    row_ids: None
    values: Tensor


class Rule(Protocol):
    """One step of an optimizer: a named tuple of numbers, with a twin in csrc/core/optim/rules."""

    def has_drift(self) -> bool:
        """Whether it changes a row that has no gradient."""

    def can_be_deferred(self) -> bool:
        """Whether it has drift that csrc/core/optim/history.h can follow."""

    def step(self, x: WeightAndMoments, gradient: Tensor) -> WeightAndMoments:
        """The definition of its result, in plain PyTorch."""


def slope(gradient: Tensor, sign: float, weight: Tensor, decay: float) -> Tensor:
    """The gradient that a rule descends. `sign` is -1 to maximize."""
    return sign * gradient + decay * weight if decay != 0 else sign * gradient


class MissedSteps(NamedTuple):
    """A row with stamp `s < steps` has missed the steps since, which amount to `drifts[s]`."""

    stamps: Tensor
    drifts: Tensor
    steps: int
