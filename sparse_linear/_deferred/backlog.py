"""The steps that a weight's untouched rows have missed."""

import torch
from torch import Tensor

from sparse_linear._core import streams
from sparse_linear._core.arguments import Gradient, MissedSteps, Rule, WeightAndMoments, drifts_of
from sparse_linear._core.native import cpu_module
from sparse_linear._core.reference import REFERENCE, Kernels
from sparse_linear._deferred.views import storage_users


class Backlog:
    """It starts when every row is current. Its tensors are unguarded, and its caller locks it."""

    def __init__(self, tensors: WeightAndMoments, kernels: Kernels) -> None:
        if tensors.weight.dim() == 1:  # a bias is one column
            tensors = WeightAndMoments(*(t if t is None else t[:, None] for t in tensors))  # type: ignore[arg-type]
        self._tensors, self._kernels = tensors, kernels
        self._storage = tensors.weight.untyped_storage()._cdata
        self._users = storage_users(self._storage)
        self._is_within_a_step = False  # stays true after Ctrl-C, when stamps may be a step ahead
        self._start()

    def _start(self) -> None:
        weight, history = self._tensors.weight, cpu_module.History()
        stamps = weight.new_zeros(len(weight), dtype=torch.int32)
        self.history, self._drifts, self._stamps = history, drifts_of(history), stamps

    def can_go_on(self) -> bool:
        """Not if a new view has got past the guard."""
        return not self._is_within_a_step and storage_users(self._storage) <= self._users

    def step(self, gradient: Gradient, rule: Rule, counter: Tensor | None) -> None:
        """Updates the gradient's rows, and defers the rest."""
        self._is_within_a_step = True
        self.catch_up(gradient.row_ids, steps_ahead=1)
        if not self._kernels.update(self._tensors, gradient, rule, False, counter, self.history):
            self.flush(False)  # the history has refused the step, which a new one never does
            self._start()
            return self.step(gradient, rule, counter)
        self._is_within_a_step = False
        return None

    def catch_up(self, indices: Tensor | None, steps_ahead: int = 0) -> None:
        missed = MissedSteps(self._stamps, self._drifts, steps := self.history.steps)
        kernels = self._kernels if indices is None or type(indices) is Tensor else REFERENCE
        kernels.catch_up(self._tensors, indices, missed, steps + steps_ahead)

    def flush(self, waits: bool) -> None:
        self.catch_up(None)


class DeviceBacklog(Backlog):
    """The history is kept by the host, and copied to the device before it is used."""

    def _start(self) -> None:
        super()._start()
        self._host_drifts, self._copied_steps = self._drifts, 0
        self._drifts = self._stamps.new_empty(self._drifts.shape, dtype=torch.float64)
        self._stream: torch.cuda.Stream | None = None

    def catch_up(self, indices: Tensor | None, steps_ahead: int = 0) -> None:
        is_on_gpu = streams.is_on_gpu(self._stamps)
        if is_on_gpu:
            self._move_to_current_stream()
        if (steps := self.history.steps) != self._copied_steps:
            source, target = self._host_drifts[:steps], self._drifts[:steps]
            streams.upload(source, target) if is_on_gpu else target.copy_(source)
            self._copied_steps = steps
        super().catch_up(indices, steps_ahead)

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
