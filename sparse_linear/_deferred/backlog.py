"""The steps that a weight's untouched rows have missed."""

from typing import Any

import torch
from torch import Tensor

from sparse_linear._core import streams
from sparse_linear._core.arguments import Factors, Rule, WeightAndMoments, drifts_of
from sparse_linear._core.kernels import on_huge_pages
from sparse_linear._core.native import cpu_module
from sparse_linear._core.reference import REFERENCE, Kernels


class Backlog:
    """It starts when every row is current. Its tensors are unguarded, and its caller locks it."""

    def __init__(self, tensors: WeightAndMoments, kernels: Kernels) -> None:
        if tensors.weight.dim() == 1:  # a bias is one column
            tensors = WeightAndMoments(*(t if t is None else t[:, None] for t in tensors))  # type: ignore[arg-type]
        self._tensors, self._kernels = tensors, kernels
        self._current: Tensor | None = None  # indices whose rows were up to date at that step
        self._current_step = 0
        self._start()

    def _start(self) -> None:
        weight, history = self._tensors.weight, cpu_module.History()
        stamps = on_huge_pages(weight.new_empty(len(weight), dtype=torch.int32)).zero_()
        self.history, self._drifts, self._stamps = history, drifts_of(history), stamps

    def step(self, gradient: Any, rule: Rule, counter: Tensor | None) -> None:
        """Updates the gradient's rows, and defers the rest."""
        if not self._kernels.update(*self.prepare(gradient, rule, counter)):
            self.flush(False)  # the history has refused the step, which a new one never does
            self._start()
            self.step(gradient, rule, counter)

    def prepare(self, gradient: Any, rule: Rule, counter: Tensor | None) -> tuple[Any, ...]:
        """Catches up the gradient's rows, and gives the arguments of the kernels' `update`."""
        if type(gradient) is not Factors:
            self.catch_up(gradient.row_ids, are_distinct=True)
        elif gradient.indices is not self._current or self.history.steps != self._current_step:
            self.catch_up(gradient.indices)
        self._current = None
        return self._tensors, gradient, rule, False, counter, self.history, self._stamps

    def catch_up(self, indices: Tensor | None, are_distinct: bool = False) -> None:
        kernels = self._kernels if indices is None or type(indices) is Tensor else REFERENCE
        steps = self.history.steps
        kernels.catch_up(self._tensors, indices, self._stamps, self._drifts, steps, are_distinct)
        self._current, self._current_step = indices, steps

    def flush(self, waits: bool) -> None:
        self.history.close()  # so it refuses a step that is still in a queue
        self.catch_up(None, True)


class DeviceBacklog(Backlog):
    """The history is kept by the host, and copied to the device before it is used."""

    def _start(self) -> None:
        super()._start()
        self._host_drifts, self._copied_steps = self._drifts, 0
        self._drifts = self._stamps.new_empty(self._drifts.shape, dtype=torch.float64)
        self._stream: torch.cuda.Stream | None = None

    def catch_up(self, indices: Tensor | None, are_distinct: bool = False) -> None:
        is_on_gpu = streams.is_on_gpu(self._stamps)
        if is_on_gpu:
            self._move_to_current_stream()
        if (steps := self.history.steps) != self._copied_steps:
            source, target = self._host_drifts[:steps], self._drifts[:steps]
            # The history may change at once, as PyTorch keeps the pinned copy until it is used.
            target.copy_(source.pin_memory() if is_on_gpu else source, non_blocking=is_on_gpu)
            self._copied_steps = steps
        super().catch_up(indices, are_distinct)

    def _move_to_current_stream(self) -> None:
        if streams.is_capturing():
            raise RuntimeError(
                "a weight with deferred updates cannot be captured while rows are behind. Call "
                "optimizer.flush() first, or use updates='dense'."
            )
        if (stream := streams.current_stream(self._stamps)) != self._stream:
            if self._stream is not None:  # a row that it has claimed may not have been written yet
                stream.wait_stream(self._stream)
            streams.record_use(self._stamps, self._drifts, *self._tensors)
            self._stream = stream

    def flush(self, waits: bool) -> None:
        super().flush(waits)
        if waits and self._stream is not None:
            self._stream.synchronize()


def new_backlog(tensors: WeightAndMoments, kernels: Kernels) -> Backlog:
    is_on_host = tensors.weight.is_cpu and not streams.is_on_gpu(tensors.weight)
    return (Backlog if is_on_host else DeviceBacklog)(tensors, kernels)
