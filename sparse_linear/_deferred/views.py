"""Finds out whether anything could see a tensor's memory without passing a guard.

The private names here end when PyTorch says in public who shares a tensor or its storage.
"""

import sys
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.multiprocessing.reductions import shared_cache

from sparse_linear._core import streams
from sparse_linear._core.private import has_native_owner, storage_users
from sparse_linear._core.slots import slots, state_dict_entries, traced_ids
from sparse_linear._deferred.costs import LENT
from sparse_linear.optim._optimizer import Optimizer


def local_tensor(tensor: Tensor) -> Tensor:
    """The very tensor that a DTensor holds, where `to_local()` gives a view."""
    return getattr(tensor, "_local_tensor", tensor)


def state_dict_entries_of(weight: Tensor) -> list[Tensor]:
    """Those that are not guarded yet. They can be guarded along with the weight."""
    free = (entry for key, entry in list(state_dict_entries.items()) if key not in slots)
    ordinary = (entry for entry in free if type(local_tensor(entry)) is Tensor)
    return [entry for entry in ordinary if _placement(local_tensor(entry)) == _placement(weight)]


def is_private(tensor: Tensor) -> bool:
    """Whether it is all of its storage, and no other process has that."""
    storage = tensor.untyped_storage()
    if tensor.is_cpu:
        is_shared = storage.is_shared()
    else:  # which says yes of all CUDA memory
        is_shared = any(sent.cdata == storage._cdata for sent in list(shared_cache.values()))
    return storage.nbytes() == tensor.nbytes and not is_shared


def find_reader(weight: Tensor, entries: list[Tensor], moments: Iterable[Tensor]) -> str | None:
    """Says what else can see these tensors, other than the state dict entries."""
    if streams.was_captured(weight):
        return "a captured CUDA graph may read it"
    is_lent = any(has_native_owner(entry) for entry in entries if type(entry) is Tensor)
    if is_lent or _is_seen_by_others(weight, len(entries)):
        is_own = is_allocated_by_pytorch(weight)
        return "a view, a NumPy array or another tensor shares its memory" if is_own else LENT
    if any(_is_seen_by_others(moment, 0) or has_native_owner(moment) for moment in moments):
        return "a view, a NumPy array or another tensor shares the memory of its optimizer state"
    if id(weight) in traced_ids and has_native_owner(weight):
        return "a module made by torch.jit.trace shares it"
    return None


def take_over_loaded_moments(optimizer: Optimizer, event: str) -> None:
    """Memory that a file or another library lends could be seen past the guard."""
    for group in optimizer.param_groups if event == "loaded" else ():
        for parameter in group["params"] if group["updates"] == "deferred" else ():
            state = optimizer.state.get(parameter, {})
            for name in optimizer._moment_names(group):
                is_ordinary = type(moment := state.get(name)) is Tensor and not moment.is_sparse
                if is_ordinary and not (is_private(moment) and is_allocated_by_pytorch(moment)):
                    state[name] = moment.clone()


def is_allocated_by_pytorch(tensor: Tensor) -> bool:
    """Not so memory that NumPy, a buffer or a mapped file lends."""
    if tensor.untyped_storage().resizable():
        return True
    try:  # torch.load and .numpy() also fix a storage's size, but leave it PyTorch's to copy
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    tensor.data_ptr()  # takes the memory back from copy-on-write
    return True


def _placement(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def references(tensor: Tensor) -> tuple[int, int]:
    """To its storage: those of tensors, and those of Python code."""
    storage = tensor.untyped_storage()
    return storage_users(storage._cdata), sys.getrefcount(storage)


_TENSORS_WHEN_ALONE, _OBJECTS_WHEN_ALONE = references(torch.empty(1, device="cpu"))


def _is_seen_by_others(tensor: Tensor, allowed: int) -> bool:
    tensors, objects = references(tensor)
    if tensors > _TENSORS_WHEN_ALONE + allowed or objects > _OBJECTS_WHEN_ALONE:
        return True
    return not is_allocated_by_pytorch(tensor)
