"""Averaging the replicated gradients of a model that also has sharded layers."""

from collections.abc import Callable
from typing import Any

from sparse_linear.distributed._private import after_backward, on_reaching


class LateReduction:
    """Runs PyTorch's reducer once the backward pass has ended.

    Left alone, it sends each bucket as soon as it is ready. Where the ranks' graphs differ, that is
    at another point among the sharded layers' messages on each rank, which can deadlock.
    """

    def __init__(self, reducer: Any, prepare: Callable[[], None]) -> None:
        self._reducer, self._prepare = reducer, prepare
        self._is_due = self._is_queued = self._has_gradients = False

    def expect_backward(self, out: Any) -> None:
        self._is_due, self._is_queued, self._has_gradients = True, False, False
        # An output is reached in the outermost pass. A parameter may be reached in a nested one.
        on_reaching(out, self._queue)

    def note_gradient(self) -> None:
        self._has_gradients = True
        self._queue()

    def _queue(self) -> None:
        if not self._is_queued:
            self._is_queued = True
            after_backward(self._reduce)

    def _reduce(self) -> None:
        self._is_queued = False
        if self._is_due and self._has_gradients:  # torch.autograd.grad leaves none
            self._is_due = False
            self._prepare()
            self._reducer.prepare_for_backward([])
            self._reducer._delay_all_reduce()
