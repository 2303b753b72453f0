"""Buffers of a fixed size and address, which take one batch after another."""

import operator

import torch
from torch import Tensor

from sparse_linear._batch.memory import note_reuse
from sparse_linear._batch.traced import Parts
from sparse_linear._core import streams
from sparse_linear._core.validation import check_extent


def new_buffers(offsets: Tensor, indices: Tensor, values: Tensor, entries: int) -> Parts:
    if isinstance(entries, bool) or not hasattr(entries, "__index__"):
        raise TypeError(f"the capacity must be an int, but is {type(entries).__name__}")
    if (entries := operator.index(entries)) < 0:
        raise ValueError(f"the capacity must not be negative, but is {entries}")
    check_extent(entries, "stored entries")
    _refuse_capture("with_capacity()")
    entries = entries if len(offsets) > 1 else 0  # no row could hold them
    with torch.inference_mode(False):
        buffers = torch.zeros_like(offsets), indices.new_zeros(entries), values.new_zeros(entries)
    note_reuse(*buffers)
    return buffers


def fill(buffers: Parts, source: Parts, non_blocking: bool) -> Parts:
    """Returns the parts of the batch: on a GPU the whole buffers, which a graph needs."""
    _refuse_capture("copy_()")
    offsets, indices, values = buffers
    _check_fits(source[-1], values)
    count, is_on_gpu = len(source[-1]), streams.is_on_gpu(values)
    if is_on_gpu:
        streams.record_use(*buffers)
    filled = offsets, indices[:count], values.detach()[:count]
    for part, given in zip(filled, source, strict=True):
        # Nothing would wait for a copy to the host.
        part.copy_(given.detach(), non_blocking and is_on_gpu)
    if not is_on_gpu:
        return filled
    values.detach()[count:].zero_()
    return buffers


def _check_fits(values: Tensor, buffer: Tensor) -> None:
    if len(values) > len(buffer):
        raise ValueError(
            f"the batch has {len(values):,} stored entries, but there is room for only "
            f"{len(buffer):,}. Use with_capacity() of a larger number, and capture again."
        )
    dtype = buffer.dtype
    if not dtype.is_floating_point and torch.promote_types(values.dtype, dtype) != dtype:
        raise TypeError(
            f"the batch's values are {values.dtype}, which {dtype} cannot hold. Cast the first "
            "batch to a wider type before with_capacity()."
        )
    if values.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "the batch's values need a gradient, which a copy would not pass back. Copy plain "
            "values, and apply what is learned afterwards with with_values()."
        )


def _refuse_capture(call: str) -> None:
    if streams.is_capturing():
        raise RuntimeError(
            f"{call} cannot be captured, as every replay would copy this one batch. Call it "
            "before the capture, and copy_() between replays."
        )
