"""Refuses the sums of sparse gradients that a CUDA graph could not replay."""

import weakref

import torch
from torch import Tensor

from sparse_linear._core import streams
from sparse_linear._core.arguments import ORDINARY_TYPES
from sparse_linear._core.private import backward_pass_id, coo_values
from sparse_linear._core.slots import memory_of

FROM_BEFORE_THE_CAPTURE = (
    "this sparse gradient was computed before the capture, so every replay would use it again. "
    "Call optimizer.zero_grad() before the capture, and capture backward() too."
)

# By the weight's storage. The entries are those that one captured backward pass has made so far.
_last_written_eagerly: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_pass_and_entries: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, int]]
_pass_and_entries = weakref.WeakKeyDictionary()


def before_adding(gradient: Tensor, weight: Tensor) -> None:
    """For a sparse gradient on a GPU that autograd is about to add to the weight's others."""
    if type(like := memory_of(weight)) not in ORDINARY_TYPES:
        return
    storage = like.untyped_storage()
    if not streams.is_capturing():
        _last_written_eagerly.add(storage)
        return
    refuse_if_from_before_the_capture(weight)
    _last_written_eagerly.discard(storage)
    last_pass, entries = _pass_and_entries.get(storage, (-1, 0))
    entries = _entries(gradient) + (entries if last_pass == backward_pass_id() else 0)
    _pass_and_entries[storage] = backward_pass_id(), entries
    # Past this size PyTorch coalesces the sum, which waits for the device.
    if (total := entries + _entries(weight.grad)) > like.numel() > 0:
        raise RuntimeError(
            f"the sparse gradients of this {tuple(like.shape)} weight add up to {total:,} rows, "
            "more than it has elements, and PyTorch cannot capture such a sum. Use "
            "sparse_grad=False, which is cheaper at this size, or a smaller capacity."
        )


def refuse_if_from_before_the_capture(weight: Tensor) -> None:
    if _entries(weight.grad) > 0 and memory_of(weight).untyped_storage() in _last_written_eagerly:
        raise RuntimeError(FROM_BEFORE_THE_CAPTURE)


def is_written_by_a_graph(weight: Tensor) -> bool:
    if not _pass_and_entries or streams.is_capturing() or _entries(weight.grad) == 0:
        return False
    storage = memory_of(weight).untyped_storage()
    return storage in _pass_and_entries and storage not in _last_written_eagerly


def _entries(gradient: Tensor | None) -> int:
    return len(coo_values(gradient)) if gradient is not None and gradient.is_sparse else 0
