"""Chooses who does the arithmetic. Each back end is a module with the functions of `Backend`."""

import warnings
from typing import Protocol

import torch
from torch import Tensor

from sparse_linear._backends import cpu, reference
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
    backend = by_device.get(device)
    if backend is None:
        backend = by_device[device] = _fall_back(device)
    return backend


def _fall_back(device: torch.device) -> Backend:
    warnings.warn(
        f"sparse_linear has no kernels for {device}, and will use slower plain PyTorch there",
        stacklevel=2,
    )
    return reference
