"""A factored gradient that a CUDA graph writes afresh on each replay."""

from typing import Any

import torch

from sparse_linear._core import streams
from sparse_linear._core.private import subclasses_ignored
from sparse_linear._ops.gradient import FactoredGradient
from sparse_linear._ops.terms import Terms


class Replays:
    """Eager code may move the gradient to other memory. The next replay must undo that."""

    def __init__(self, terms: Terms) -> None:
        self._has_replayed = torch.ones((), dtype=torch.bool, device=terms.device)
        self._captured: Any = (), None, None
        self._is_moved = False

    def note_change(self, terms: Terms) -> None:
        if streams.is_capturing():
            self._captured = terms.factors, terms.rows, terms.dense
        elif not self._is_moved:
            self._has_replayed.zero_()
            self._is_moved = True

    def bring_back(self, terms: Terms) -> bool:
        """It waits for the GPU, but only after such a move."""
        if not (self._is_moved and not streams.is_capturing() and self._has_replayed):
            return False
        (terms.factors, terms.rows, terms.dense), self._is_moved = self._captured, False
        return True


def watch_for_replays(terms: Terms) -> None:
    if streams.is_capturing():
        terms.replays = Replays(terms)


def refuse_if_from_before_the_capture(weight: torch.Tensor) -> None:
    """For a weight that a product gives rows to."""
    with subclasses_ignored():
        gradient = weight.grad
    if type(gradient) is FactoredGradient:
        is_old = gradient.terms.replays is None and gradient.terms.dense is None
    else:
        is_old = gradient is not None and gradient.is_sparse and gradient._nnz() > 0
    if is_old:
        raise RuntimeError(
            "this gradient was computed before the capture, so every replay would use it again. "
            "Call optimizer.zero_grad() before the capture, and capture backward() too."
        )
