"""What fills a parameter's slot: all that was decided about its steps when it was first met.

An updater holds no tensor that the user can reach. It is handed the parameter and its state at
each step, and says whether they are still those that it was made for. If not, another is made.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from sparse_linear._core import streams
from sparse_linear._core.arguments import (
    ORDINARY_TYPES,
    WEIGHT_TYPES,
    DenseGradient,
    Factors,
    Gradient,
    Rule,
    is_aligned,
    is_packed,
    packed,
)
from sparse_linear._core.kernels import CpuKernels, kernels_for, on_huge_pages
from sparse_linear._core.native import HAS_KERNELS, fingerprint, read_count
from sparse_linear._core.reference import REFERENCE
from sparse_linear._core.slots import Slot, Updater
from sparse_linear._ops.gradient import FactoredGradient
from sparse_linear._ops.rows import as_matrix, rows_of
from sparse_linear.optim._options import Group

State: TypeAlias = dict[str, Any]
Names: TypeAlias = tuple[str | None, str | None, str | None]
Held: TypeAlias = tuple[Any, ...]  # a parameter, its three moments and its count of steps, or None


class QueuedStep(NamedTuple):
    """It waits to share a native call. csrc/bindings/whole_steps.h reads it by position."""

    arguments: tuple[Any, ...]  # of the kernels' `update`
    lock: Any = None  # only a deferred step has these three, and only that can be refused
    steps_in_history: int = 0
    take_afresh: Any = None


Queue: TypeAlias = list[QueuedStep] | None

HALVES = (torch.float16, torch.bfloat16)
_CPU = torch.device("cpu")
_MOST_STEPS_AT_ONCE = 32


class Schedule(NamedTuple):
    """How a rule's `rate`, `shrink` and `eps` follow from the learning rate and the step's number.

    Its twin is in csrc/cuda/clock.h.
    """

    lr_decay: float = 0.0
    first_keep: float = 0.0
    second_keep: float = 0.0
    weight_decay: float = 0.0  # only if it is decoupled
    eps: float = 0.0
    corrects_eps: bool = True

    def at(self, lr: float, step: int) -> tuple[float, float, float]:
        lr_decay, first_keep, second_keep, weight_decay, eps, corrects_eps = self
        correction = math.sqrt(1 - second_keep**step)
        rate = lr * correction / (1 - first_keep**step) / (1 + (step - 1) * lr_decay)
        return rate, 1 - lr * weight_decay, eps * correction if corrects_eps else eps


def rate_of(group: Group) -> float:
    return max(float(group["lr"]), 0.0)  # the history of missed steps needs rates of one sign


class Rules(dict[tuple[int, bool, bool], Rule]):
    """What a group's options make of each step, by its number from 1, is_lazy and is_rowwise.

    Any new option, as a new lr, gets new Rules. While they last, ever more steps are worked out at
    once: one rule alone takes several times as long, as its code has left the processor's caches.
    """

    def __init__(
        self, group: Group, at: Callable[..., Rule], schedule: Schedule, need_count: bool = True
    ) -> None:
        """`at` takes the lr first. Unless they `need_count`, only the first step may differ."""
        self.group, self.at, self.schedule, self.need_count = group, at, schedule, need_count

    def __missing__(self, key: tuple[int, bool, bool]) -> Rule:
        step, is_lazy, is_rowwise = key
        spent = 0
        while self.pop((step - spent - 1, is_lazy, is_rowwise), None) is not None:
            spent += 1
        lr = rate_of(self.group)
        for later in range(step, step + min(2 * spent + 1, _MOST_STEPS_AT_ONCE)):
            self[later, is_lazy, is_rowwise] = self.at(lr, later, is_lazy, is_rowwise)
        return self[key]


@dataclass(frozen=True, slots=True)
class Settings:
    """What an updater depends on, of an optimizer and one of its groups."""

    group_id: int
    keys: tuple[str | None, ...]  # in a parameter's state: of each moment, and of the count
    updates: str
    fused: bool | None  # None if the user has set neither `fused` nor `foreach`
    is_capturable: bool
    is_rowwise: bool
    initial_moment: float
    counts_steps: bool
    fused_devices: tuple[str, ...]  # torch.optim's. If none, it cannot take these steps


class Request(NamedTuple):
    """For a new updater, which completes `state`. That is a copy until every check has passed."""

    settings: Settings
    groups: list[Group]
    group: Group
    slot: Slot
    parameter: Tensor
    state: State
    gradient: Tensor | None
    needs_kernels: bool = False

    def held(self) -> Held:
        return self.parameter, *map(self.state.get, self.settings.keys)  # type: ignore[arg-type]


class Repeat(NamedTuple):
    """What a KernelUpdater has decided. csrc/bindings/repeated_step.h reads it by position."""

    settings: Settings
    fingerprint: object
    form: tuple[torch.Size, torch.dtype]
    takes_dense: bool
    is_lazy: bool
    is_rowwise: bool
    has_counter: bool


class ParameterUpdater(Updater):
    is_atomic = False  # whether Ctrl-C cannot divide its step, which autograd does not see
    torch_fuses: Any = NotImplemented  # or else torch.optim takes the step, with this as `fused`

    def checked(self, held: Held, gradient: Tensor) -> Any:
        """The gradient as `apply` takes it, or None if this updater is no longer the right one."""

    def apply(
        self, held: Held, gradient: Any, rules: Rules, queue: Queue, wrappers: Held = ()
    ) -> str | None:
        """Takes or queues the step, and may return a warning. `wrappers` are around `held`."""


class KernelUpdater(ParameterUpdater):
    def __init__(self, request: Request, counter_device: torch.device = _CPU) -> None:
        settings, weight, state = request.settings, request.parameter, request.state
        if weight.dtype not in WEIGHT_TYPES:
            raise TypeError(f"a parameter must be real floats, but is {weight.dtype}")
        self.settings, self.kernels = settings, kernels_for(weight)
        self.form = weight.shape, weight.dtype
        self.has_started = state.get(settings.keys[0] or "") is not None
        self.is_lazy = settings.updates == "lazy"
        self.is_rowwise = settings.is_rowwise and weight.dim() > 1
        # A 16-bit parameter's rounding is drawn from the step's number.
        self.has_counter = settings.counts_steps or weight.dtype in HALVES
        self.takes_dense = not suits_torch(request)
        self.is_packed = is_packed(weight)
        self.is_atomic = self.is_packed and hasattr(self.kernels, "module")
        self.can_queue = self.is_packed and type(self.kernels) is CpuKernels
        self._dims = weight.dim()
        self._dense_as_is = self._dims == 2 or (self._dims == 1 and not self.kernels.has_streams)
        if self.has_counter:
            make_counter(state, counter_device)
        for name in filter(None, settings.keys[:3]):
            state[name] = self._moment(state.get(name), weight)
        self.fingerprint = fingerprint(*request.held())
        if self.has_started:
            self._start()

    def _start(self) -> None:
        """Only a first step may have a rule of its own."""
        self.has_started = True
        if type(self) is KernelUpdater and self.can_queue and self._dense_as_is:
            self.repeat = Repeat(*(getattr(self, name) for name in Repeat._fields))

    def _moment(self, moment: Tensor | None, weight: Tensor) -> Tensor:
        dtype = torch.float32 if weight.dtype in HALVES else weight.dtype
        if moment is not None:
            return packed(moment.to(dtype))
        moment = weight.new_empty(moment_shape(self.settings, weight), dtype=dtype)
        return on_huge_pages(moment).fill_(self.settings.initial_moment)

    def checked(self, held: Held, gradient: Tensor) -> Gradient | None:
        if fingerprint(*held) != self.fingerprint:
            return None
        if type(gradient) is FactoredGradient:
            terms = gradient.terms
            is_moved = terms.dense is not None or terms.replays is not None
            dense = gradient.written_out() if is_moved and gradient.is_written_out() else None
            like = terms if dense is None else dense
            if (like.shape, like.dtype) != self.form:
                raise gradient_error(held[0], gradient)
            return terms.for_step(dense, self.settings.updates != "dense")
        if (is_dense := gradient.layout is torch.strided) and not self.takes_dense:
            return None
        if (gradient.shape, gradient.dtype) != self.form:
            raise gradient_error(held[0], gradient)
        if not is_dense:
            return rows_of(gradient.detach() if gradient.requires_grad else gradient, self.kernels)
        return DenseGradient(None, gradient if self._dense_as_is else as_matrix(gradient.detach()))

    def apply(
        self, held: Held, gradient: Gradient, rules: Rules, queue: Queue, wrappers: Held = ()
    ) -> str | None:
        is_lazy = self.is_lazy and type(gradient) is not DenseGradient
        # Read only now, as a parameter may be listed twice.
        taken = int(read_count(held[4])) if rules.need_count else self.has_started
        rule = rules[taken + 1, is_lazy, self.is_rowwise]
        return self.update(
            held, gradient, rule, is_lazy, queue if self.can_queue else None, wrappers
        )

    def update(
        self,
        held: Held,
        gradient: Gradient,
        rule: Rule,
        is_lazy: bool,
        queue: Queue = None,
        wrappers: Held = (),
    ) -> str | None:
        tensors = held[:4]
        if not self.is_packed:
            weight = packed(held[0].detach())
            tensors = weight, *tensors[1:]
        kind, values = type(gradient), gradient.values
        if self._dims != 2 and (kind is Factors or values.ndim != self._dims):
            tensors = tuple(t if t is None else as_matrix(t.data) for t in tensors)
        every_row = kind is not DenseGradient and not is_lazy and rule.has_drift()
        kernels = self.kernels if type(values) in ORDINARY_TYPES else REFERENCE
        clock = held[4] if self.has_counter else None
        arguments = (tensors, gradient, rule, every_row, clock, None, None)
        if queue is not None and self.has_started:
            queue.append(QueuedStep(arguments))
            return None
        kernels.update(*arguments)
        if not self.is_packed:
            held[0].copy_(weight)
        if not self.has_started:
            self._start()
        return None


class TorchUpdater(ParameterUpdater):
    """For a dense gradient that torch.optim's function takes, with the others like it."""

    def __init__(self, request: Request) -> None:
        self.settings = settings = request.settings
        parameter, state = request.parameter, request.state
        self._is_contiguous = request.gradient is None or request.gradient.is_contiguous()
        can_fuse = (
            type(parameter) in ORDINARY_TYPES
            and parameter.is_floating_point()
            and parameter.is_contiguous()
            and self._is_contiguous
            and parameter.device.type in settings.fused_devices
        )
        self.torch_fuses = fused = (can_fuse or None) if settings.fused is None else settings.fused
        if settings.counts_steps:
            make_counter(state, parameter.device if fused else _CPU)
        for name in filter(None, settings.keys[:3]):
            if state.get(name) is None and settings.counts_steps:  # SGD makes its own
                start = settings.initial_moment
                fill = complex(start, start) if parameter.is_complex() else start
                state[name] = torch.full_like(parameter, fill)
            elif state.get(name) is not None and fused and parameter.is_contiguous():
                state[name] = state[name].contiguous()  # fused kernels ignore strides
        self._fingerprint = fingerprint(*request.held())

    def checked(self, held: Held, gradient: Tensor) -> Tensor | None:
        is_same = is_dense(gradient) and fingerprint(*held) == self._fingerprint
        if not is_same or gradient.is_contiguous() != self._is_contiguous:
            return None
        if (gradient.shape, gradient.dtype) != (held[0].shape, held[0].dtype):
            raise gradient_error(held[0], gradient)
        return gradient


def suits_torch(request: Request) -> bool:
    """Whether a dense gradient goes to torch.optim, which would keep 16-bit moments in 16 bits."""
    settings, weight = request.settings, request.parameter
    if request.needs_kernels or weight.dtype in HALVES or not settings.fused_devices:
        return False
    is_usual = type(weight) in ORDINARY_TYPES and weight.dtype in WEIGHT_TYPES
    is_on_cpu = HAS_KERNELS and weight.is_cpu and not streams.is_on_gpu(weight)
    return settings.fused is not None or not (is_usual and is_on_cpu and weight.is_contiguous())


def goes_to_torch(request: Request) -> bool:
    return (request.gradient is None or is_dense(request.gradient)) and suits_torch(request)


def is_dense(gradient: Tensor) -> bool:
    return gradient.layout is torch.strided and type(gradient) is not FactoredGradient


# Leaves put theirs in front. The first that does not return None fills the slot.
kinds: list[Callable[[Request], ParameterUpdater | None]] = [
    lambda request: TorchUpdater(request) if goes_to_torch(request) else KernelUpdater(request)
]


def make_updater(request: Request) -> ParameterUpdater:
    return next(filter(None, (kind(request) for kind in kinds)))


def moment_shape(settings: Settings, parameter: Tensor) -> torch.Size:
    return parameter.shape[:1] if settings.is_rowwise and parameter.dim() > 1 else parameter.shape


def make_counter(state: State, device: torch.device) -> None:
    """A tensor as in torch.optim, on the device that will read it."""
    taken = state.get("step", 0)
    form = (taken.device, taken.dtype, taken.dim()) if isinstance(taken, Tensor) else None
    if form != (device, torch.float32, 0) or not is_aligned(taken):
        # A fill does not wait for a GPU, as a copy would.
        state["step"] = torch.full((), float(taken), dtype=torch.float32, device=device)


def gradient_error(parameter: Tensor, gradient: Tensor) -> ValueError:
    return ValueError(
        f"a {parameter.dtype} parameter of shape {tuple(parameter.shape)} has a "
        f"{gradient.dtype} gradient of shape {tuple(gradient.shape)}"
    )
