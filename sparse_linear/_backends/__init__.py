"""Chooses who does the arithmetic. Each back end has the functions of `Backend`."""

import warnings
from typing import Protocol

import torch
from torch import Tensor

from sparse_linear._backends import cpu, reference, self_check
from sparse_linear._backends.arguments import Missed, RowSparse, Rule, Trained
from sparse_linear._backends.cuda import CudaBackend
from sparse_linear._batch import SparseBatch


class Backend(Protocol):
    """Arguments are checked: shapes fit, and real tensors share one type and one device."""

    def forward(
        self, x: SparseBatch, weight: Tensor, bias: Tensor | None, alpha: float, beta: float
    ) -> Tensor:
        """`alpha * x @ weight + beta * bias`, for a bias of one row or of the result's shape."""

    def weight_gradient(self, x: SparseBatch, upstream: Tensor, alpha: float) -> Tensor:
        """`alpha * x.T @ upstream`."""

    def sparse_weight_gradient(
        self, x: SparseBatch, upstream: Tensor, alpha: float
    ) -> tuple[Tensor, Tensor]:
        """The distinct columns of `x`, ascending, and those rows of the weight gradient."""

    def values_gradient(
        self, x: SparseBatch, upstream: Tensor, weight: Tensor, alpha: float
    ) -> Tensor:
        """`alpha * upstream @ weight.T` at the stored entries of `x`, whose values are unused."""

    def bias_gradient(self, upstream: Tensor, beta: float) -> Tensor:
        """`beta` times the sum of the rows of `upstream`."""

    def update(self, trained: Trained, gradient: RowSparse, rule: Rule, every_row: bool) -> None:
        """Steps the gradient's rows or, with zeros for the others, every row."""

    def catch_up(self, trained: Trained, indices: Tensor | None, missed: Missed, mark: int) -> None:
        """Applies their drift, once, to the indexed rows or to all, and stamps them `mark`."""


# A subclass may keep its elements anywhere, or expect to see each operation.
ORDINARY_TYPES = frozenset({Tensor, torch.nn.Parameter})

by_device: dict[torch.device, Backend] = {
    torch.device("cpu"): cpu,
    torch.device("meta"): reference,
}


def backend_for(*tensors: Tensor | None) -> Backend:
    """The back end for tensors that share a device. At least one is not None."""
    for tensor in tensors:
        if tensor is not None:
            if type(tensor) not in ORDINARY_TYPES:
                return reference
            present = tensor
    device = present.device
    return by_device.get(device) or _first_use(device)


def _first_use(device: torch.device) -> Backend:
    if device.type != "cuda":
        return _fall_back(device, "it has no kernels for that kind of device")
    try:
        backend = CudaBackend(self_check.native_module(), device)
        # The check waits for the device, which a capture forbids. A later call will make it.
        if not self_check.is_capturing(device):
            self_check.check(backend)
            by_device[device] = backend
    except self_check.UnusableError as error:
        return _fall_back(device, str(error))
    return backend


def _fall_back(device: torch.device, cause: str) -> Backend:
    by_device[device] = reference
    warnings.warn(f"sparse_linear will use slower plain PyTorch on {device}: {cause}", stacklevel=2)
    return reference
