"""The arguments of the kernels. csrc/bindings/operations.h reads them by position."""

from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

WEIGHT_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
# A subclass may keep its elements anywhere, or expect to see each operation.
ORDINARY_TYPES = frozenset({Tensor, torch.nn.Parameter})
_DRIFT_NUMBERS = 9


class Csr(NamedTuple):
    """The parts of a SparseBatch, in memory that nobody else writes to."""

    offsets: Tensor
    indices: Tensor
    values: Tensor
    shape: tuple[int, ...]


Batch: TypeAlias = Any  # a Csr or a SparseBatch


class WeightAndMoments(NamedTuple):
    """A contiguous matrix and its moments, which are float32 if it is a 16-bit type."""

    weight: Tensor
    first: Tensor | None = None
    second: Tensor | None = None
    largest: Tensor | None = None


class QuantizedWeight(NamedTuple):
    """Each row holds its codes, and then a float32 scale and offset: see csrc/core/quantized.h."""

    packed: Tensor  # int8
    width: int
    copies: tuple[Tensor, Tensor] | None = None  # of its parts, which an export holds instead

    @staticmethod
    def row_bytes(width: int) -> int:
        return (width + 3) // 4 * 4 + 8

    def parts(self) -> tuple[Tensor, Tensor]:
        """The codes and the scales. Row `r` is `scales[r, 0] * codes[r] + scales[r, 1]`."""
        return self.copies or (
            self.packed[:, : self.width],
            self.packed[:, -8:].view(torch.float32),
        )

    def rows(self, numbers: Tensor) -> Tensor:
        codes, scales = QuantizedWeight(self.packed.index_select(0, numbers), self.width).parts()
        return codes.float() * scales[:, :1] + scales[:, 1:]


class RowSparse(NamedTuple):
    """The rows of a gradient that may not be zero."""

    row_ids: Tensor  # int64, distinct and ascending, of shape (1, count) as in a COO tensor
    values: Tensor


class PaddedRows(NamedTuple):
    """A RowSparse of a size that does not depend on the data, so that a GPU need not be asked.

    The padding comes last. Its values are negative zeros, which change no sum.
    """

    row_ids: Tensor  # padded with the number of rows, which the kernels pass over
    values: Tensor

    def without_padding(self, rows: int) -> RowSparse:
        count = int((self.row_ids < rows).sum())
        return RowSparse(self.row_ids[:, :count], self.values[:count])


class Factors(NamedTuple):
    """The gradient `x.T @ upstream`, as the arrays of `x` and a matrix. All are contiguous."""

    offsets: Tensor
    indices: Tensor
    values: Tensor
    upstream: Tensor

    def batch(self, features: int) -> Csr:
        return Csr(self.offsets, self.indices, self.values, (len(self.upstream), features))


class DenseGradient(NamedTuple):
    row_ids: None
    values: Tensor


Rows: TypeAlias = RowSparse | PaddedRows
Gradient: TypeAlias = RowSparse | PaddedRows | Factors | DenseGradient


class Rule(Protocol):
    """One step of an optimizer: a named tuple of numbers, with a twin in csrc/core/optim/rules."""

    def has_drift(self) -> bool:
        """Whether it changes a row that has no gradient."""

    def can_be_deferred(self) -> bool:
        """Whether it has drift that csrc/cpu/history.h can follow."""

    def step(self, x: WeightAndMoments, gradient: Tensor) -> WeightAndMoments:
        """The definition of its result, in plain PyTorch."""


class Clock(NamedTuple):
    """The learning rate and the steps taken, on the device, where a replay reads them afresh."""

    lr: Tensor
    steps: Tensor | None
    schedule: Any  # the optimizers' Schedule


def is_aligned(tensor: Tensor) -> bool:
    """A tensor on a mapped file may start at any byte, and the kernels cannot write to that."""
    try:
        return type(tensor) not in ORDINARY_TYPES or tensor.data_ptr() % tensor.itemsize == 0
    except RuntimeError:  # it has no memory of its own
        return True


def is_packed(tensor: Tensor) -> bool:
    """Whether its memory holds exactly its elements, in order, as the kernels need."""
    return tensor.is_contiguous() and not tensor.is_neg() and is_aligned(tensor)


def packed(tensor: Tensor) -> Tensor:
    return tensor if is_packed(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def slope(gradient: Tensor, sign: float, weight: Tensor, decay: float) -> Tensor:
    """The gradient that a rule descends. `sign` is -1 to maximize."""
    return sign * gradient + decay * weight if decay != 0 else sign * gradient


def drifts_of(history: Any) -> Tensor:
    """A native History's table, without a copy: a row for each step that it has room for."""
    return torch.frombuffer(history, dtype=torch.float64).view(-1, _DRIFT_NUMBERS)
