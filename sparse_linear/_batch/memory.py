"""Sharing memory between tensors, NumPy and native code, and knowing whose it is.

NumPy's scans of a CPU tensor are much quicker than PyTorch's, but whatever goes into a batch must
be allocated by PyTorch. Memory that NumPy lends counts as borrowed, and is copied at each use.
"""

import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparse_linear._core.private import is_transforming

_reused: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def is_shareable(array: NDArray[Any]) -> bool:
    """Whether a tensor can use this array's memory as it is."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative and array.dtype.char != "g"


def from_numpy(array: NDArray[Any]) -> Tensor:
    """A tensor over the array's memory if it is shareable, and over a copy otherwise."""
    if not is_shareable(array):
        dtype = np.float64 if array.dtype.char == "g" else array.dtype.newbyteorder("=")
        array = np.array(array, dtype=dtype, order="C")
    elif not array.flags.writeable:
        # PyTorch warns that it cannot protect a read-only array. Nothing here writes to one.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    if array.size == 1 and array.ndim > 0:
        array = array.reshape(())[(np.newaxis,) * array.ndim]  # it may have a negative stride
    return torch.from_numpy(array)


def is_readable(tensor: Tensor) -> bool:
    """Whether its numbers are at hand, and no compiler or transform must see what reads them."""
    if torch.compiler.is_compiling():
        return False
    return type(tensor) is Tensor and tensor.is_cpu and not is_transforming()


def array_of(tensor: Tensor) -> NDArray[Any]:
    """A view to read. `Tensor.numpy()` would mark the caller's memory as borrowed, for good."""
    return np.from_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor)


def new_indices(size: int) -> tuple[Tensor, NDArray[np.int64]]:
    """An empty int64 vector, and a view through which to fill it. DLPack's may be read-only."""
    tensor = torch.empty(size, dtype=torch.int64, device="cpu")
    if size == 0:
        return tensor, np.empty(0, np.int64)
    place = {"data": (tensor.data_ptr(), False), "shape": (size,), "typestr": "i8"}
    return tensor, np.asarray(SimpleNamespace(__array_interface__=place, owner=tensor))


def note_reuse(*buffers: Tensor) -> None:
    """Says that these may be overwritten, by another batch or through another tensor."""
    _reused.update(buffer.untyped_storage() for buffer in buffers)


def is_borrowed(tensor: Tensor) -> bool:
    """Whether the memory is another library's or a reused buffer, and so may change unseen."""
    try:
        storage = tensor.untyped_storage()
        if _reused and storage in _reused:
            return True
        # What a loader's worker sends cannot be resized either, but is PyTorch's own.
        is_fixed = tensor.is_cpu and not (storage.resizable() or storage.is_shared())
    except NotImplementedError:  # the wrappers of torch.func have no storage
        return False
    return is_fixed and not (torch.cuda.is_initialized() and tensor.is_pinned())


def may_borrow(*parts: object) -> bool:
    """A compiler cannot see whose memory it is."""
    if torch.compiler.is_compiling():
        return True
    return any(type(part) is Tensor and is_borrowed(part) for part in parts)
