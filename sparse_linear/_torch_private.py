"""Every use of a PyTorch name that starts with an underscore and has no public equivalent."""

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import GetAttrKey, register_pytree_node

__all__ = [
    "GetAttrKey",
    "coo_indices",
    "coo_values",
    "current_stream_handle",
    "is_any_autocast_enabled",
    "is_transforming",
    "is_zero_tensor",
    "outside_transforms",
    "register_pytree_node",
]

is_any_autocast_enabled = torch._C._is_any_autocast_enabled

outside_transforms = torch._C._DisableFuncTorch

_is_functorch_active = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing


def is_transforming() -> bool:
    """Whether torch.func, forward AD or torch.jit.trace needs to see every operation."""
    return _is_functorch_active() or forward_ad._current_level >= 0 or _is_jit_tracing()


def current_stream_handle(index: int) -> int:
    """`torch.cuda.current_stream(index).cuda_stream`, without building the Stream."""
    return torch._C._cuda_getCurrentRawStream(index)


def is_zero_tensor(x: Tensor) -> bool:
    """Whether this is one of autograd's tensors of zeros with no memory behind them."""
    return x._is_zerotensor()


def coo_indices(x: Tensor) -> Tensor:
    """The stored indices, whether or not the tensor is coalesced."""
    return x._indices()


def coo_values(x: Tensor) -> Tensor:
    """The stored values, detached, whether or not the tensor is coalesced."""
    return x._values()
