"""A factored gradient that a CUDA graph writes afresh on each replay."""

from typing import Any

import torch

from sparse_linear._core import streams
from sparse_linear._core.private import subclasses_ignored
from sparse_linear._ops.gradient import FactoredGradient
from sparse_linear._ops.terms import Terms


class Replays:
    """Eager code or another graph may move the gradient to other memory. A replay undoes that."""

    def __init__(self, terms: Terms) -> None:
        self._captured: list[Any] = []  # what it was at the end of each capture
        # Each graph writes its place in that list, from 1, and eager code writes 0.
        self._last_writer = torch.empty((), dtype=torch.int32, device=terms.device)
        self.is_moved = False

    def start(self, capture: int) -> None:
        self._captured.append(((), None, None))
        self._last_writer.fill_(len(self._captured))
        self.capture = capture
        self.is_moved = False

    def note_change(self, terms: Terms) -> None:
        if streams.is_capturing():
            self._captured[-1] = terms.factors, terms.rows, terms.dense
        else:
            self._last_writer.zero_()
            self.is_moved = True

    def bring_back(self, terms: Terms) -> bool:
        """It waits for the GPU, but only after a move."""
        if streams.is_capturing() or not (self.is_moved or len(self._captured) > 1):
            return False
        if not 0 < (writer := int(self._last_writer)) <= len(self._captured):
            return False
        (terms.factors, terms.rows, terms.dense), self.is_moved = self._captured[writer - 1], False
        return True


def watch_for_replays(terms: Terms) -> None:
    if streams.is_capturing():
        terms.replays = terms.replays or Replays(terms)
        terms.replays.start(terms.kernels.capture_id())


def refuse_if_from_before_the_capture(weight: torch.Tensor) -> None:
    """For a weight that a product gives rows to."""
    with subclasses_ignored():
        gradient = weight.grad
    if type(gradient) is FactoredGradient:
        replays = gradient.terms.replays
        is_old = gradient.terms.dense is None
        if replays is not None:  # another graph's would miss what eager code does between the two
            is_old = replays.is_moved or replays.capture != gradient.terms.kernels.capture_id()
    else:
        is_old = gradient is not None and gradient.is_sparse and gradient._nnz() > 0
    if is_old:
        raise RuntimeError(
            "this gradient was computed before the capture, so every replay would use it again. "
            "Call optimizer.zero_grad() before the capture, and capture backward() too."
        )
