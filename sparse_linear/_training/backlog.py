"""The steps that untouched rows have missed, kept where every reader of the weight can find them.

A backlog belongs to the weight's memory and not to the optimizer, so it outlives the optimizer and
covers detached copies and views.
"""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sparse_linear._backends import ORDINARY_TYPES, backend_for
from sparse_linear._backends.arguments import MissedSteps, RowSparse, Rule, WeightAndMoments
from sparse_linear._compat import (
    is_transforming,
    not_compiled,
    outside_transforms,
    running_data_parallel,
)
from sparse_linear._native import cpu_module

_DRIFT_NUMBERS = 9

# By the address of the weight's storage, which the backlog keeps alive.
backlogs: dict[int, "Backlog"] = {}


class Backlog:
    """The missed steps of one weight, from when every row was up to date until `flush`."""

    def __init__(self, tensors: WeightAndMoments, optimizer: torch.optim.Optimizer) -> None:
        parameter = tensors.weight
        self.tensors = tensors._replace(weight=parameter.detach())
        self.optimizer = weakref.ref(optimizer)
        self._history = cpu_module.History(tensors.second is not None)
        self._drifts = torch.frombuffer(self._history, dtype=torch.float64).view(-1, _DRIFT_NUMBERS)
        self._device_drifts = self._drifts.to(parameter.device)
        self._copied_steps = 0
        self._is_within_a_step = False  # stays true after Ctrl-C, when stamps may be a step ahead
        self._stamps = parameter.new_zeros(len(parameter), dtype=torch.int32)
        self.is_undisturbed = True  # read only by data-parallel training, which every rank does
        self._lock = threading.RLock()  # the collector may flush at any moment
        self._stream = torch.cuda.current_stream(parameter.device) if parameter.is_cuda else None
        self.is_open = True
        self._when_dropped = weakref.finalize(parameter, self.flush)  # a view may live on
        self._when_dropped.atexit = False
        self._address = parameter.data_ptr()
        backlogs[self._address] = self
        _watch_other_optimizers()

    def follows(self, tensors: WeightAndMoments) -> bool:
        """Whether this can take another step, on the same memory."""
        if self._is_within_a_step:
            return False
        ours = self.tensors
        same_moments = ours.first is tensors.first and ours.second is tensors.second
        return self.is_open and same_moments and ours.weight.data_ptr() == tensors.weight.data_ptr()

    def step(self, gradient: RowSparse, rule: Rule) -> bool:
        """Updates the gradient's rows and defers the rest, unless the history refuses the step."""
        with self._lock:
            self._is_within_a_step = True
            self._catch_up(gradient.row_ids, mark=self._history.steps + 1)
            if not self._history.record(rule):
                return False
            self._copy_drifts_to_device()
            backend_for(self.tensors.weight).update(self.tensors, gradient, rule, False)
            self._is_within_a_step = False
        return True

    def catch_up(self, indices: Tensor) -> None:
        with self._lock:
            if self.is_open:
                self._catch_up(indices, self._history.steps)

    def flush(self) -> None:
        with self._lock:
            if self.is_open:
                self._catch_up(None, self._history.steps)
                if self._stream is not None:
                    self._stream.synchronize()  # later readers will not know to wait for it
                self.is_open = False
                self._when_dropped.detach()
                backlogs.pop(self._address, None)

    def _catch_up(self, indices: Tensor | None, mark: int) -> None:
        if self._stream is not None:
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("deferred updates cannot be captured. Use updates='dense'.")
            # A row that another stream has claimed may not have been written yet.
            stream = torch.cuda.current_stream(self._stream.device)
            if stream != self._stream:
                stream.wait_stream(self._stream)
                self._stream = stream
        self._copy_drifts_to_device()  # if Ctrl-C kept the step from it
        missed = MissedSteps(self._stamps, self._device_drifts, self._history.steps)
        backend_for(self.tensors.weight, indices).catch_up(self.tensors, indices, missed, mark)

    def _copy_drifts_to_device(self) -> None:
        if not self._device_drifts.is_cpu and (steps := self._history.steps) != self._copied_steps:
            self._device_drifts[:steps].copy_(self._drifts[:steps])
            self._copied_steps = steps


def catch_up(weight: Tensor, indices: Tensor) -> None:
    """Brings the indexed rows up to date."""
    backlog = _backlog_of(weight)
    if backlog is None:
        return
    if weight.shape == backlog.tensors.weight.shape and weight.is_contiguous():
        backlog.is_undisturbed &= torch.is_grad_enabled() and running_data_parallel() is not None
        backlog.catch_up(indices)
    else:
        backlog.flush()  # a slice or a transpose numbers the rows in its own way


def flush(weight: Tensor) -> None:
    """Brings every row up to date."""
    if backlogs:
        _flush(weight)


def is_undisturbed(weight: Tensor) -> bool:
    """Whether drift is pending, and none of it was applied at a moment of this rank's own."""
    backlog = backlogs.get(weight.data_ptr())
    return backlog is not None and backlog.is_undisturbed


@not_compiled
def _flush(weight: Tensor) -> None:
    if backlog := _backlog_of(weight):
        backlog.flush()


def _backlog_of(weight: Tensor) -> Backlog | None:
    if is_transforming() or type(weight) not in ORDINARY_TYPES:
        # There is no telling what a wrapped tensor holds.
        with outside_transforms():
            for backlog in list(backlogs.values()):
                backlog.flush()
        return None
    return backlogs.get(weight.untyped_storage().data_ptr())


def flush_those_of_others(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Before an optimizer's step, applies the drift that another one left on its parameters."""
    foreign = {key for key, log in backlogs.copy().items() if log.optimizer() is not optimizer}
    for group in optimizer.param_groups if foreign else ():
        for parameter in group["params"]:
            is_plain = type(parameter) in ORDINARY_TYPES and parameter.layout == torch.strided
            if is_plain and parameter.data_ptr() in foreign:
                flush(parameter)


@functools.cache
def _watch_other_optimizers() -> None:
    register_optimizer_step_pre_hook(flush_those_of_others)
