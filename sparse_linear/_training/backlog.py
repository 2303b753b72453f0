"""The steps that a weight's untouched rows have missed."""

import torch
from torch import Tensor

from sparse_linear import _streams
from sparse_linear._backends import backend_for
from sparse_linear._backends.arguments import MissedSteps, Rows, Rule, WeightAndMoments, drifts_of
from sparse_linear._compat import storage_users
from sparse_linear._native import cpu_module


class Backlog:
    """It starts when every row is current. Its tensors are unguarded, and its caller locks it."""

    def __init__(self, tensors: WeightAndMoments) -> None:
        self.tensors, weight = tensors, tensors.weight
        self._history = cpu_module.History()
        self._device_drifts = self._drifts = drifts_of(self._history)
        self._copied_steps = 0
        self._is_within_a_step = False  # stays true after Ctrl-C, when stamps may be a step ahead
        self._stamps = weight.new_zeros(len(weight), dtype=torch.int32)
        self._users = storage_users(weight.untyped_storage())
        self._stream: torch.cuda.Stream | None = None
        if _streams.is_on_gpu(weight) or not weight.is_cpu:
            self._device_drifts = weight.new_empty(self._drifts.shape, dtype=torch.float64)
        if _streams.is_on_gpu(weight):
            self._move_to(_streams.current_stream(weight))

    @property
    def steps(self) -> int:
        return self._history.steps

    def follows(self, tensors: WeightAndMoments) -> bool:
        """Whether this can take another step: on the same tensors, with no new view of them."""
        ours = self.tensors
        return (
            ours.weight is tensors.weight
            and ours.first is tensors.first
            and ours.second is tensors.second
            and not self._is_within_a_step
            and storage_users(ours.weight.untyped_storage()) <= self._users
        )

    def step(self, gradient: Rows, rule: Rule, counter: Tensor | None) -> bool:
        """Updates the gradient's rows and defers the rest, unless the history refuses the step."""
        self._is_within_a_step = True
        self._catch_up(gradient.row_ids, mark=self._history.steps + 1)
        backend = backend_for(self.tensors.weight)
        if not backend.update(self._matrices(), gradient, rule, False, counter, self._history):
            return False
        self._copy_drifts_to_device()
        self._is_within_a_step = False
        return True

    def catch_up(self, indices: Tensor) -> None:
        self._catch_up(indices, self._history.steps)

    def flush(self) -> None:
        self._catch_up(None, self._history.steps)

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def _catch_up(self, indices: Tensor | None, mark: int) -> None:
        if self._stream is not None:
            if _streams.is_capturing():
                raise RuntimeError(
                    "a weight with deferred updates cannot be captured while rows are behind. Call "
                    "optimizer.flush() first, or use updates='dense'."
                )
            if (stream := _streams.current_stream(self._stamps)) != self._stream:
                # A row that the other stream has claimed may not have been written yet.
                stream.wait_stream(self._stream)
                self._move_to(stream)
        self._copy_drifts_to_device()  # if Ctrl-C kept the step from it
        missed = MissedSteps(self._stamps, self._device_drifts, self._history.steps)
        backend_for(self.tensors.weight, indices).catch_up(self._matrices(), indices, missed, mark)

    def _matrices(self) -> WeightAndMoments:
        """A bias is one column. Views that were kept would count as onlookers."""
        if self.tensors.weight.dim() == 2:
            return self.tensors
        weight, *moments = self.tensors
        return WeightAndMoments(weight[:, None], *(m if m is None else m[:, None] for m in moments))

    def _move_to(self, stream: torch.cuda.Stream) -> None:
        _streams.record_use(self._stamps, self._device_drifts, *self.tensors)
        self._stream = stream

    def _copy_drifts_to_device(self) -> None:
        if self._device_drifts is self._drifts or (steps := self.steps) == self._copied_steps:
            return
        if self._stream is None:
            self._device_drifts[:steps].copy_(self._drifts[:steps])
        else:
            _streams.upload(self._drifts[:steps], self._device_drifts[:steps])
        self._copied_steps = steps
