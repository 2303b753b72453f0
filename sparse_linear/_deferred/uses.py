"""Which uses of a tensor need its elements. Whatever is not listed here is taken to."""

from typing import Any

import torch
from torch import Tensor

_ATTRIBUTES = """
    shape ndim dtype device layout itemsize nbytes names name
    is_cpu is_cuda is_meta is_mps is_xpu is_xla is_mtia is_ipu is_maia is_vulkan
    is_sparse is_sparse_csr is_mkldnn is_nested is_quantized
    grad _grad grad_dtype grad_fn requires_grad retains_grad is_leaf output_nr
    _version _base _backward_hooks _post_accumulate_grad_hooks
"""
_METHODS = """
    __len__ __dir__ dim ndimension size numel nelement stride storage_offset element_size
    sparse_dim dense_dim get_device is_contiguous is_floating_point is_complex is_signed
    is_conj is_neg is_inference is_pinned is_shared
    requires_grad_ retain_grad register_hook register_post_accumulate_grad_hook
"""
_FUNCTIONS = "numel is_floating_point is_complex result_type"

NEEDS_NO_ELEMENTS: set[Any] = {
    *(
        getattr(getattr(Tensor, name), access)
        for name in _ATTRIBUTES.split()
        if hasattr(Tensor, name)
        for access in ("__get__", "__set__")
    ),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    *(getattr(torch, name) for name in _FUNCTIONS.split()),
}

ON_THE_GRADIENT = {Tensor.grad.__get__, Tensor.grad.__set__}  # type: ignore[union-attr]

MAKES_ONE_LIKE_IT: set[Any] = {
    *(Tensor.new_empty, torch.empty_like, Tensor.new_empty_strided),
    *(Tensor.new_zeros, torch.zeros_like, Tensor.new_ones, torch.ones_like),
    *(Tensor.new_full, torch.full_like, torch.rand_like, torch.randn_like),
}

# A guarded tensor points elsewhere, so these are asked of its real memory.
DESCRIBES_MEMORY = {Tensor.stride, Tensor.is_contiguous, Tensor.is_pinned, Tensor.is_shared}

# As in `x.to(weight)`.
READS_ONLY_SELF = {Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.reshape_as, Tensor.expand_as}

# PyTorch calls no `__torch_function__` for these, or calls it after it has noted the class.
UNANNOUNCED_METHODS = ("as_subclass", "set_", "new", "__deepcopy__", "__reduce_ex__", "__repr__")


def is_own_operator(function: Any) -> bool:
    """A compiled graph calls these, and they bring the rows that they read up to date."""
    if getattr(function, "namespace", None) != "sparse_linear":
        return False
    ours = torch.ops.sparse_linear
    return function is ours.forward.default or function is ours.values_gradient.default


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", repr(function))
    return f".{function.__self__.__name__}" if name in ("__get__", "__set__") else f"{name}()"
