"""What the package asks of a GPU's streams, in one place so that the tests can emulate it."""

import weakref

import torch
from torch import Tensor

from sparse_linear._core.arguments import ORDINARY_TYPES

# A graph keeps a weight's address, and nothing tells when it is replayed or dropped.
_captured: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


def is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def is_capturing() -> bool:
    """Whether work for the GPU is being recorded in a graph, rather than done."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def note_if_capturing(weight: Tensor | None) -> None:
    if (
        weight is not None
        and type(weight) in ORDINARY_TYPES
        and is_on_gpu(weight)
        and is_capturing()
    ):
        _captured.add(weight.untyped_storage())


def was_captured(weight: Tensor) -> bool:
    if not (_captured and type(weight) in ORDINARY_TYPES and weight.layout == torch.strided):
        return False
    return weight.untyped_storage() in _captured


def current_stream(tensor: Tensor) -> torch.cuda.Stream:
    return torch.cuda.current_stream(tensor.device)


def record_use(*tensors: Tensor | None) -> None:
    """Keeps PyTorch from reusing their memory, once freed, before this stream is done with it."""
    present = [tensor for tensor in tensors if tensor is not None and is_on_gpu(tensor)]
    stream = current_stream(present[0]) if present else None
    for tensor in present:
        tensor.record_stream(stream)  # type: ignore[arg-type]
