"""Buffers of a fixed size and address, which take one batch after another."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_linear._batch.memory import note_reuse
from sparse_linear._core import streams
from sparse_linear._core.validation import check_extent


class Buffers(NamedTuple):
    offsets: Tensor
    indices: Tensor
    values: Tensor

    @staticmethod
    def like(offsets: Tensor, indices: Tensor, values: Tensor, entries: int) -> "Buffers":
        if isinstance(entries, bool) or not hasattr(entries, "__index__"):
            raise TypeError(f"the capacity must be an int, but is {type(entries).__name__}")
        if (entries := operator.index(entries)) < 0:
            raise ValueError(f"the capacity must not be negative, but is {entries}")
        check_extent(entries, "stored entries")
        _refuse_capture("with_capacity()")
        entries = entries if len(offsets) > 1 else 0  # no row could hold them
        with torch.inference_mode(False):
            parts = (
                torch.zeros_like(offsets),
                indices.new_zeros(entries),
                values.new_zeros(entries),
            )
        note_reuse(*parts)
        return Buffers(*parts)

    def fill(
        self, offsets: Tensor, indices: Tensor, values: Tensor, non_blocking: bool
    ) -> "Buffers":
        """Returns the parts of the batch: on a GPU the whole buffers, which a graph needs."""
        count = len(indices)
        self._check_fits(values)
        if streams.is_on_gpu(self.values):
            streams.record_use(*self)
        filled = Buffers(self.offsets, self.indices[:count], self.values.detach()[:count])
        # Nothing would wait for a copy to the host.
        non_blocking = non_blocking and streams.is_on_gpu(self.values)
        for part, source in zip(filled, (offsets, indices, values.detach()), strict=True):
            part.copy_(source, non_blocking)
        if not streams.is_on_gpu(self.values):
            return filled
        self.values.detach()[count:].zero_()
        return self

    def _check_fits(self, values: Tensor) -> None:
        _refuse_capture("copy_()")
        if len(values) > len(self.values):
            raise ValueError(
                f"the batch has {len(values):,} stored entries, but there is room for only "
                f"{len(self.values):,}. Use with_capacity() of a larger number, and capture again."
            )
        dtype = self.values.dtype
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
