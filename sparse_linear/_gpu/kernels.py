"""A GPU's kernels object. Streams, padding and captures live here, and the CPU's has none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparse_linear._core import streams
from sparse_linear._core.arguments import (
    Batch,
    Clock,
    Gradient,
    PaddedRows,
    Rows,
    Rule,
)
from sparse_linear._core.kernels import NativeKernels
from sparse_linear._core.reference import Kernels
from sparse_linear._core.slots import slots
from sparse_linear._gpu import gradients


def current_stream_handle(index: int) -> int:
    """Until `torch.cuda.current_stream(index).cuda_stream` is cheap."""
    return torch._C._cuda_getCurrentRawStream(index)


class GpuReference(Kernels):
    """Plain PyTorch on a GPU, and the base of the native kernels there."""

    has_streams = True
    watch_for_replays = staticmethod(gradients.watch_for_replays)

    def is_capturing_onto(self, weight: Tensor | None) -> bool:
        """Raises if a graph could not add a gradient of some rows to the weight's."""
        if not streams.is_capturing():
            return False
        if not hasattr(self, "module") or (weight is not None and id(weight) not in slots):
            raise RuntimeError(
                "a gradient of some rows can be captured only for an optimizer of sl.optim, and "
                "only where the CUDA kernels are in use, which `python -m sparse_linear` tells. "
                "For another optimizer, use sparse_grad=False."
            )
        if weight is not None:
            gradients.refuse_if_from_before_the_capture(weight)
        return True

    def count_columns(self, indices: Tensor, features: int, most: int) -> int:
        """Counting would mean a wait, so about half of the entries are taken to be repeats."""
        return min(len(indices) // 2, features)

    def forward(
        self, x: Batch, weight: Tensor, bias: Tensor | None, alpha: float, beta: float
    ) -> Tensor:
        streams.note_if_capturing(weight)
        return super().forward(x, weight, bias, alpha, beta)

    def values_gradient(
        self, x: Batch, upstream: Tensor, weight: Tensor, alpha: float, bias: Tensor | None = None
    ) -> Tensor:
        streams.note_if_capturing(weight)
        streams.note_if_capturing(bias)
        return super().values_gradient(x, upstream, weight, alpha, bias)


class GpuKernels(GpuReference, NativeKernels):
    """They get PyTorch's memory and current stream. Only `sparse_weight_gradient` waits."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self.module, self.device = module, device

    def new_gradient(self, like: Tensor, shape: tuple[int, ...], is_dense: bool) -> Tensor:
        return like.new_zeros(shape) if is_dense else self.new_result(like, shape)

    def capture_id(self) -> int:
        return int(self.module.capture_id(current_stream_handle(self.device.index)))

    def new_workspace(self, words: int) -> Tensor:
        return torch.empty(words, dtype=torch.int32, device=self.device)

    def run(self, kernel: Callable[..., Any], x: Batch, *arguments: object) -> Any:
        return self.launch(kernel, x.offsets, x.indices, *arguments)

    def launch(self, kernel: Callable[..., Any], *arguments: object) -> Any:
        index = self.device.index
        place = (index, current_stream_handle(index), self.new_workspace)
        if torch.cuda.current_device() == index:
            return kernel(*arguments, place)
        with torch.cuda.device(index):
            return kernel(*arguments, place)

    def touched_rows(self, x: Batch, upstream: Tensor, alpha: float) -> Rows:
        """They are padded to as many as a batch of these sizes could have."""
        features = x.shape[-1]
        size = min(len(x.indices), features) if len(x.offsets) > 1 else 0
        row_ids = upstream.new_empty(1, size, dtype=torch.int64)
        out = PaddedRows(row_ids, self.new_result(upstream, (size, upstream.shape[-1])))
        self.run(self.module.padded_weight_gradient, x, x.values, features, upstream, out, alpha)
        return out

    def update(
        self,
        parts: tuple[Any, ...],
        gradient: Gradient,
        rule: Rule,
        every_row: bool,
        clock: Any = None,
        history: Any = None,
        stamps: Tensor | None = None,
    ) -> bool:
        streams.record_use(*parts[1:], *(clock[:2] if isinstance(clock, Clock) else ()))
        if not isinstance(clock, Clock):
            arguments = (parts, gradient, rule, every_row, clock, history, stamps)
            return bool(self.launch(self.module.update, *arguments))
        lr, steps = (part if part is None else part.view(1) for part in clock[:2])
        timing = (lr, steps, clock.schedule)
        self.launch(self.module.update_by_clock, parts, gradient, rule, every_row, *timing)
        return True

    def catch_up(self, *arguments: Any) -> None:
        self.launch(self.module.catch_up, *arguments)
