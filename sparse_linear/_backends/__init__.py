"""Chooses who does the arithmetic on a device: native kernels, or else the reference."""

import warnings

import torch
from torch import Tensor

from sparse_linear import _streams
from sparse_linear._backends import self_check
from sparse_linear._backends.devices import Cpu, Gpu
from sparse_linear._backends.native import NativeBackend
from sparse_linear._backends.reference import REFERENCE, Backend
from sparse_linear._compat import is_dtensor
from sparse_linear._native import HAS_KERNELS

_DTENSOR_ADVICE = (
    "sparse_linear's kernels take a DTensor only in a layer that sl.distributed.shard has sharded. "
    "This one goes to slower plain PyTorch, which raises unless the other tensors are DTensors too."
)

NATIVE_CPU = NativeBackend(Cpu())

# A subclass may keep its elements anywhere, or expect to see each operation.
ORDINARY_TYPES = frozenset({Tensor, torch.nn.Parameter})

by_device: dict[torch.device, Backend] = {
    torch.device("cpu"): NATIVE_CPU if HAS_KERNELS else REFERENCE,
    torch.device("meta"): REFERENCE,
}


def backend_for(*tensors: Tensor | None) -> Backend:
    """The back end for tensors that share a device. At least one is not None."""
    for tensor in tensors:
        if tensor is not None:
            if type(tensor) not in ORDINARY_TYPES:
                if is_dtensor(tensor):
                    warnings.warn(_DTENSOR_ADVICE, stacklevel=2)
                return REFERENCE
            present = tensor
    device = present.device
    return by_device.get(device) or _first_use(device)


def _first_use(device: torch.device) -> Backend:
    if not HAS_KERNELS:  # the import has warned of it
        return REFERENCE
    if device.type != "cuda":
        return _fall_back(device, "it has no kernels for that kind of device")
    try:
        backend = NativeBackend(Gpu(self_check.native_module(), device))
        # The check waits for the device, which a capture forbids. A later call will make it.
        if not _streams.is_capturing():
            self_check.check(backend, device)
            by_device[device] = backend
    except self_check.UnusableError as error:
        return _fall_back(device, str(error))
    return backend


def _fall_back(device: torch.device, cause: str) -> Backend:
    by_device[device] = REFERENCE
    warnings.warn(f"sparse_linear will use slower plain PyTorch on {device}: {cause}", stacklevel=2)
    return REFERENCE
