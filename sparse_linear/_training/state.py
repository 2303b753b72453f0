"""All that is known about one weight that trains with deferred updates.

While rows are behind, the weight and its moments are guarded. Only `with_current_rows` gets past
the guard. Any other use is an interruption, which brings every row up to date first.
"""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparse_linear._backends.arguments import Rows, Rule, WeightAndMoments
from sparse_linear._compat import is_in_backward, outside_transforms, running_data_parallel
from sparse_linear._training import deferral, guard, views
from sparse_linear._training.backlog import Backlog
from sparse_linear._training.shards import local_of
from sparse_linear._training.update import update_now

# After this many interrupted steps in a row, the full pass is cheaper.
_HABIT = 3

# More products than this between two steps are an evaluation, and are not looked into.
_MOST_READS = 64

# By the weight's id. A state lasts while an optimizer has it, or any of its tensors is guarded.
_states: "weakref.WeakValueDictionary[int, WeightState]" = weakref.WeakValueDictionary()
_tracking = threading.RLock()
_locked_for_fork: list["WeightState"] = []


class WeightState:
    """It does not hold the weight itself, which may be dropped with rows still behind."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._backlog: Backlog | None = None
        self._guarded_ids: list[int] = []  # with no backlog, they are only being watched
        self._interrupted_by: str | None = None  # since the last step
        self._interrupted_steps = 0  # in a row
        self._steps_until_watch = 0
        self._complaint: str | None = None
        self._has_warned = False
        self._is_replicated = False
        self._own_reads: list[Tensor] = []  # the indices of products that other ranks may not make
        self.expects_sparse_gradient = False

    @property
    def pending_steps(self) -> int:
        backlog = self._backlog
        return 0 if backlog is None else backlog.steps

    def catch_up(self, indices: Tensor, is_training: bool) -> None:
        with self._lock:
            is_noted = self._is_replicated and len(self._own_reads) <= _MOST_READS
            if is_noted and not _is_on_every_rank(is_training):
                self._own_reads.append(indices.clone())
            if self._backlog is not None:
                self._backlog.catch_up(indices)

    def interrupt(self, cause: str) -> None:
        with self._lock:
            if self._guarded_ids:
                self._interrupted_by = self._interrupted_by or cause
                self._settle(waits=True)  # other streams will not know that a read has written

    def is_in_step_with_other_ranks(self, touched: Tensor) -> bool:
        """Whether no drift was applied at a moment of this rank's own, where it rounds apart.

        Every rank is about to catch up the rows of this rank's gradient, which `touched` lists.
        """
        self._is_replicated, reads = True, self._own_reads
        if not self._guarded_ids or len(reads) > _MOST_READS:
            return False
        return all(bool(torch.isin(indices, touched).all()) for indices in reads)

    def step(
        self,
        held: WeightAndMoments,
        gradient: Rows,
        rule: Rule,
        counter: Tensor | None,
        wrappers: Sequence[Tensor] = (),
    ) -> None:
        """`held` has the tensors that the user can reach, and `wrappers` the DTensors on them."""
        with self._lock:
            self._count_interruption()
            backlog, touched = self._backlog, gradient.values.shape[0]
            plain = _each(guard.plain_of, held)
            if not (
                deferral.can_defer(plain, rule)
                and deferral.is_cheaper_to_defer(plain.weight, touched, backlog is not None)
            ):
                self._settle()
                update_now(held, gradient, rule, counter)
            elif backlog is None or not backlog.follows(plain):
                del backlog, plain  # or they would count as views
                self._first_step(held, gradient, rule, counter, wrappers)
            elif not backlog.step(gradient, rule, counter):
                backlog.flush()
                self._backlog = Backlog(plain)
                self._backlog.step(gradient, rule, counter)

    def before_dense_step(self, weight: Tensor) -> None:
        with self._lock:
            self._settle()
            if (
                self.expects_sparse_gradient
                and deferral.has_a_deferrable_form(weight)
                and deferral.is_cheaper_to_defer(weight, 0, False)
            ):
                self._interrupted_by = "a dense gradient, as from a penalty or a tied module"
            self._count_interruption()

    def warn_if_off(self, weight: Tensor) -> None:
        if self._complaint is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"deferral is off for a weight of shape {tuple(weight.shape)} while "
                f"{self._complaint}. Results are right, but each step passes over all of its rows. "
                "Remove the cause, or give that weight updates='dense'.",
                stacklevel=4,
            )

    def _count_interruption(self) -> None:
        if self._interrupted_by is not None:
            self._interrupted_steps += 1
            if self._interrupted_steps >= _HABIT:
                self._complaint = f"every step needs all of it, for {self._interrupted_by}"
        elif self._guarded_ids:
            self._interrupted_steps = 0
        self._interrupted_by, self._own_reads = None, []

    def _first_step(
        self,
        held: WeightAndMoments,
        gradient: Rows,
        rule: Rule,
        counter: Tensor | None,
        wrappers: Sequence[Tensor],
    ) -> None:
        """Starts to defer if it is safe. In a habit, only watches now and then for its end."""
        self._settle()
        weight, *moments = tensors = [tensor for tensor in held if tensor is not None]
        for tensor in tensors:
            guard.interrupt(tensor, "another optimizer's step")
        is_habit = self._interrupted_steps >= _HABIT
        if is_habit and self._steps_until_watch > 0:
            self._steps_until_watch -= 1
            return update_now(held, gradient, rule, counter)
        if not all(map(views.is_private, tensors)):
            return update_now(held, gradient, rule, counter)

        allowed = views.allowed_views(weight)
        onlooker = views.find_onlooker(weight, len(allowed), moments)
        self._complaint = onlooker or self._complaint
        # A replica must round as the others do, so it defers with them and is then interrupted.
        if onlooker is not None and not self._is_replicated:
            return update_now(held, gradient, rule, counter)
        if is_habit:
            update_now(held, gradient, rule, counter)
            self._steps_until_watch = deferral.steps_between_watches(weight)
            self._protect(held, [*allowed, *wrappers])
        else:
            self._backlog = Backlog(self._protect(held, [*allowed, *wrappers]))
            self._backlog.step(gradient, rule, counter)
        return None if onlooker is None else self.interrupt("a view")

    def _protect(self, held: WeightAndMoments, others: list[Tensor]) -> WeightAndMoments:
        """`others` are views of the weight, or DTensors on such views or on `held`."""
        with torch.inference_mode(False):
            plain = _each(Tensor.detach, held)
        memory = {id(t): m for t, m in zip(held, plain, strict=True) if m is not None}
        tensors = {id(t): t for t in (*held, *others, *map(local_of, others)) if t is not None}
        self._guarded_ids = list(tensors)
        for tensor in tensors.values():
            guard.protect(tensor, memory.get(id(local_of(tensor)), plain.weight), self)
        return plain

    def _settle(self, waits: bool = False) -> None:
        """Ctrl-C at any line leaves every row that is behind guarded."""
        if self._backlog is not None:
            with outside_transforms():
                self._backlog.flush()
            if waits:
                self._backlog.wait()
            self._backlog = None
        guard.release(self._guarded_ids, self)
        self._guarded_ids = []


def state_of(weight: Tensor) -> WeightState | None:
    return _states.get(id(weight))


def track(weight: Tensor) -> WeightState:
    """The weight's state, which is new unless another optimizer has it."""
    with _tracking:
        return _states.setdefault(id(weight), WeightState())


def _lock_all() -> None:
    """A forked child has no other threads to finish their rows, or to release their locks."""
    _tracking.acquire()
    while True:
        for state in list(_states.values()):
            if not state._lock.acquire(timeout=0.1):
                break
            _locked_for_fork.append(state)
        else:
            return
        _unlock_states()  # that lock's thread may be waiting for one of these


def _unlock_states() -> None:
    while _locked_for_fork:
        _locked_for_fork.pop()._lock.release()


def _unlock_all() -> None:
    _unlock_states()
    _tracking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock_all, after_in_parent=_unlock_all, after_in_child=_unlock_all)


def with_current_rows(weight: Tensor, indices: Tensor, is_training: bool = False) -> Tensor:
    """The weight's memory, unguarded, with the indexed rows up to date."""
    if (post := guard.posts.get(id(weight))) is None:
        views.note_if_capturing(weight)
        return weight
    if (state := state_of(weight)) is post.keeper and state is not None:
        state.catch_up(indices, is_training)
    else:
        post.keeper.interrupt("a product with its state dict or its optimizer state")
    views.note_if_capturing(post.plain)
    return post.plain


def _is_on_every_rank(is_training: bool) -> bool:
    """A backward pass reads only rows that its forward did."""
    return is_in_backward() or (is_training and running_data_parallel() is not None)


def _each(change: Callable[[Tensor], Tensor], tensors: WeightAndMoments) -> WeightAndMoments:
    weight, first, second, largest = tensors
    return WeightAndMoments(
        change(weight),
        first if first is None else change(first),
        second if second is None else change(second),
        largest if largest is None else change(largest),
    )
