"""Finds out whether anything could see a tensor's memory without passing a guard."""

import sys
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from sparse_linear import _streams
from sparse_linear._backends import ORDINARY_TYPES
from sparse_linear._compat import (
    has_native_owner,
    is_allocated_by_pytorch,
    storage_users,
    was_sent_to_another_process,
)
from sparse_linear._training.shards import local_of

_of_state_dicts: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_traced_ids: set[int] = set()
_captured: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def allow(view: Tensor) -> None:
    """Notes a view in a state dict, so that it can be guarded along with its weight."""
    _of_state_dicts[id(view)] = view


def note_tracing(weight: Tensor) -> None:
    """A traced module keeps the weight itself, and reads it from C++."""
    _traced_ids.add(id(weight))


def note_if_capturing(weight: Tensor) -> None:
    """A graph keeps the weight's address, and nothing tells when it is replayed or dropped."""
    if _streams.is_capturing() and type(weight) in ORDINARY_TYPES and _streams.is_on_gpu(weight):
        _captured.add(weight.untyped_storage())


def was_captured(weight: Tensor) -> bool:
    if not (_captured and type(weight) in ORDINARY_TYPES and weight.layout == torch.strided):
        return False
    return weight.untyped_storage() in _captured


def allowed_views(weight: Tensor) -> list[Tensor]:
    """Those that are not guarded yet."""
    return [
        view
        for view in list(_of_state_dicts.values())
        if type(local_of(view)) is Tensor and _placement(local_of(view)) == _placement(weight)
    ]


def is_private(tensor: Tensor) -> bool:
    """Whether it is all of its storage, and no other process has that."""
    storage = tensor.untyped_storage()
    is_shared = storage.is_shared() if tensor.is_cpu else was_sent_to_another_process(storage)
    return storage.nbytes() == tensor.nbytes and not is_shared


def is_own(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and is_private(tensor) and is_allocated_by_pytorch(tensor)


def find_onlooker(weight: Tensor, allowed: int, moments: Iterable[Tensor]) -> str | None:
    """Says what else can see these tensors, given how many views of the weight will be guarded."""
    if was_captured(weight):
        return "a captured CUDA graph may read it"
    if _is_seen_by_others(weight, allowed):
        return "a view, a NumPy array or another tensor shares its memory"
    if any(_is_seen_by_others(moment, 0) or has_native_owner(moment) for moment in moments):
        return "a view, a NumPy array or another tensor shares the memory of its optimizer state"
    if id(weight) in _traced_ids and has_native_owner(weight):
        return "a module made by torch.jit.trace shares it"
    return None


def _placement(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _references(tensor: Tensor) -> tuple[int, int]:
    """To its storage: those of tensors, and those of Python code."""
    storage = tensor.untyped_storage()
    return storage_users(storage), sys.getrefcount(storage)


_TENSORS_WHEN_ALONE, _OBJECTS_WHEN_ALONE = _references(torch.empty(1, device="cpu"))


def _is_seen_by_others(tensor: Tensor, allowed: int) -> bool:
    tensors, objects = _references(tensor)
    if tensors > _TENSORS_WHEN_ALONE + allowed or objects > _OBJECTS_WHEN_ALONE:
        return True
    return not is_allocated_by_pytorch(tensor)
