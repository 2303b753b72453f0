"""The updater that visits only the touched rows, and puts off the others' drift.

While rows are behind, the weight and its moments are guarded. Only `current_rows` gets past the
guard. Any other use is an interruption, which brings every row up to date first.
"""

import dataclasses
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparse_linear._core.arguments import DenseGradient, Factors, Gradient, Rule, WeightAndMoments
from sparse_linear._core.native import fingerprint
from sparse_linear._core.private import backward_pass_id, outside_transforms, running_data_parallel
from sparse_linear._core.slots import slots
from sparse_linear._deferred import costs, guard, views
from sparse_linear._deferred.backlog import Backlog, new_backlog
from sparse_linear.optim._updaters import (
    Held,
    KernelUpdater,
    Queue,
    QueuedStep,
    Request,
    goes_to_torch,
)

_MOST_INTERRUPTED_STEPS = 3  # in a row. After that, the full pass is cheaper
_STEPS_BETWEEN_TRIES = 16
_STEPS_BETWEEN_COUNTS = 8  # once so many in a row have touched too many rows
_MOST_READS = 64  # more products than this between two steps are an evaluation


@dataclasses.dataclass
class Interruptions:
    cause: str | None = None  # of the first since the last step
    steps: int = 0  # in a row
    steps_until_try: int = 0
    crowded_steps: int = 0  # in a row, that touched too many rows
    has_warned: bool = False

    def end_step(self) -> str | None:
        """Says why deferring is off for a while, if it now is."""
        cause, self.cause = self.cause, None
        self.steps = 0 if cause is None else self.steps + 1
        if self.steps < _MOST_INTERRUPTED_STEPS:
            return None
        self.steps_until_try = _STEPS_BETWEEN_TRIES
        return f"every step needs all of it, for {cause}"


def deferred_updater(request: Request) -> "DeferredUpdater | None":
    settings = request.settings
    if settings.updates != "deferred" or not costs.is_worth_deferring(request.parameter):
        return None
    # A table's dense gradients are seen here, so that the user can be told of them.
    if request.slot.gets_rows and settings.fused is None:
        request = request._replace(needs_kernels=True)
    return None if goes_to_torch(request) else DeferredUpdater(request)


class DeferredUpdater(KernelUpdater):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        slot, weight = request.slot, request.parameter
        self._slot: Callable[[], Any] = weakref.ref(slot)  # a step's optimizer keeps it alive
        self._held_ids = tuple(map(id, request.held()))
        self._interruptions = slot.interruptions = slot.interruptions or Interruptions()
        self._most_rows = [costs.most_touched_rows(weight, is_on) for is_on in (False, True)]
        self._unfit = costs.why_unfit(weight) or (request.settings.keys[2] and "amsgrad is on")
        self._lock = threading.RLock()
        self._backlog: Backlog | None = None
        self._guards: dict[int, guard.Guard] = {}  # by the tensor's id
        self._unguarded_fingerprint = self.fingerprint
        self._own_reads: list[Tensor] = []  # the indices of products that other ranks may not make
        self._lent: tuple[Tensor, object] | None = None  # the memory, and who had it before
        with _making:
            _updaters.add(self)

    def memory_of(self, tensor: Tensor) -> Tensor:
        found = self._guards.get(id(tensor))
        return tensor if found is None else found.memory

    def current_rows(self, tensor: Tensor, indices: Tensor, is_training: bool) -> Tensor:
        with self._lock:
            if (found := self._guards.get(id(tensor))) is None:
                return tensor
            if id(tensor) != self._held_ids[0] or self._backlog is None:
                self.settle("a product with its state dict or its optimizer state")
                return tensor
            if (slot := self._slot()) is not None and slot.is_replicated:
                self._note_read(indices, is_training)
            self._backlog.catch_up(indices)
            return found.memory

    def lend_rows(self, tensor: Tensor, indices: Tensor) -> Tensor:
        with self._lock:
            memory = self.current_rows(tensor, indices, False)
            if memory is not tensor and self._lent is None:
                self._lent = memory, views.references(memory)
            return memory

    def settle(self, cause: str) -> None:
        with self._lock:
            if self._guards:
                self._interruptions.cause = self._interruptions.cause or cause
                self._flush(waits=True)  # other streams will not know that a read has written

    def pending_steps(self) -> int:
        backlog = self._backlog
        return 0 if backlog is None else int(backlog.history.steps)

    def is_in_step_with_other_ranks(self, touched: Tensor) -> bool:
        """Whether no drift was applied at a moment of this rank's own, where it rounds apart.

        Every rank is about to catch up the rows of this rank's gradient, which `touched` lists.
        """
        if not self._guards or len(self._own_reads) > _MOST_READS:
            return False
        return all(bool(torch.isin(indices, touched).all()) for indices in self._own_reads)

    def _note_read(self, indices: Tensor, is_training: bool) -> None:
        """A backward pass reads only rows that its forward did."""
        is_on_every_rank = backward_pass_id() != -1 or (is_training and running_data_parallel())
        if not is_on_every_rank and len(self._own_reads) <= _MOST_READS:
            self._own_reads.append(indices.clone())

    def update(
        self,
        held: Held,
        gradient: Gradient,
        rule: Rule,
        is_lazy: bool,
        queue: Queue = None,
        wrappers: Held = (),
    ) -> str | None:
        with self._lock:
            if self._lent is not None and views.references(self._lent[0]) != self._lent[1]:
                self.settle("a view of some of its rows")
            seen, backlog = self._interruptions, self._backlog
            self._lent, self._own_reads = None, []
            counter = held[4] if self.has_counter else None
            is_dense = type(gradient) is DenseGradient
            if is_dense and self._slot().gets_rows:
                seen.cause = "a dense gradient, as from a penalty, a tied module or fullgraph=True"
            obstacle = seen.end_step() if seen.cause or (seen.steps and backlog) else None

            unfit = self._unfit if rule.can_be_deferred() else costs.why_not_followed(rule)
            most = 0 if is_dense or unfit else self._most_rows[backlog is not None]
            pays = gradient.values.shape[0] < most
            # Replicas must decide alike, whatever steps each took before it became one.
            run = 0 if self._slot().is_replicated else seen.crowded_steps
            is_time_to_count = run < _STEPS_BETWEEN_COUNTS or run % _STEPS_BETWEEN_COUNTS == 0
            if most and not pays and type(gradient) is Factors and is_time_to_count:
                features = self.form[0][0]
                pays = self.kernels.count_columns(gradient.indices, features, int(most) + 1) < most
            seen.crowded_steps = run + 1 if most and not pays else 0
            if not pays or seen.steps_until_try:
                if unfit and not is_dense and costs.always_drifts(rule):
                    obstacle = unfit
                seen.steps_until_try = max(seen.steps_until_try - 1, 0)
                self._flush()
                super().update(held, gradient, rule, is_lazy)
            elif backlog is None:
                obstacle = self._first_step(held, gradient, rule, wrappers)
            elif queue is None:
                backlog.step(gradient, rule, counter)
            else:
                afresh = functools.partial(self.update, held, gradient, rule, is_lazy)
                arguments = backlog.prepare(gradient, rule, counter)
                queue.append(QueuedStep(arguments, self._lock, backlog.history.steps, afresh))
            return obstacle and self._warning(obstacle)

    def _warning(self, obstacle: str) -> str | None:
        if self._interruptions.has_warned:
            return None
        self._interruptions.has_warned = True
        return (
            f"deferral is off for a weight of shape {tuple(self.form[0])} while {obstacle}. "
            "Results are right, but each step passes over all of its rows. Remove the cause, or "
            "give that weight updates='dense'."
        )

    def _first_step(self, held: Held, gradient: Gradient, rule: Rule, wrappers: Held) -> str | None:
        """Starts to defer if that is safe. Otherwise it may say why not."""
        self._flush()
        weight, *moments = tensors = [tensor for tensor in held[:4] if tensor is not None]
        if not all(map(views.is_private, tensors)) or any(id(m) in slots for m in moments):
            super().update(held, gradient, rule, False)
            return "it is part of a larger tensor, or another process or optimizer shares it"
        entries = views.state_dict_entries_of(weight)
        obstacle = views.find_reader(weight, entries, moments)
        # A replica must round as the others do, so it defers with them and is then interrupted.
        if obstacle is not None and not self._slot().is_replicated:
            super().update(held, gradient, rule, False)
            return obstacle
        self._backlog = new_backlog(self._protect(held, [*entries, *wrappers]), self.kernels)
        self._backlog.step(gradient, rule, held[4] if self.has_counter else None)
        self.has_started = True
        if obstacle is not None:
            self.settle("a view")
        return obstacle

    def _protect(self, held: Held, others: list[Tensor]) -> WeightAndMoments:
        """`others` are views of the weight, or DTensors on such views or on `held`."""
        with torch.inference_mode(False):
            aliases: list[Any] = [t if t is None else t.detach() for t in held[:4]]
        memory = WeightAndMoments(*aliases)
        own = {id(tensor): alias for tensor, alias in zip(held, aliases, strict=False)}
        tensors = (*held[:4], *others, *map(views.local_tensor, others))
        for key, tensor in {id(t): t for t in tensors if t is not None}.items():
            alias = own.get(id(views.local_tensor(tensor)), memory.weight)
            self._guards[key] = guard.Guard(tensor, alias, self._slot(), self._forget)
            self._guards[key].start()
        self.fingerprint = fingerprint(*held)
        return memory

    def _forget(self, key: int) -> None:
        """A guarded tensor has died, and another may get its id."""
        slots.pop(key, None)
        self._guards.pop(key, None)
        if key in self._held_ids:
            self.fingerprint = None

    def _flush(self, waits: bool = False) -> None:
        """Ctrl-C at any line leaves every row that is behind guarded."""
        if not self._guards:
            return
        with outside_transforms():
            if self._backlog is not None:
                self._backlog.flush(waits)
                self._backlog = None
            self.fingerprint = self._unguarded_fingerprint
            for each in list(self._guards.values()):
                each.end()
            self._guards, self._lent = {}, None


_updaters: "weakref.WeakSet[DeferredUpdater]" = weakref.WeakSet()
_making = threading.RLock()
_locked_for_fork: list[DeferredUpdater] = []


def _lock_all() -> None:
    """A forked child has no other threads to finish their rows, or to release their locks."""
    _making.acquire()
    while True:
        for updater in list(_updaters):
            if not updater._lock.acquire(timeout=0.1):
                break
            _locked_for_fork.append(updater)
        else:
            return
        _unlock_updaters()  # that lock's thread may be waiting for one of these
        time.sleep(0.001)


def _unlock_updaters() -> None:
    while _locked_for_fork:
        _locked_for_fork.pop()._lock.release()


def _unlock_all() -> None:
    _unlock_updaters()
    _making.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock_all, after_in_parent=_unlock_all, after_in_child=_unlock_all)
