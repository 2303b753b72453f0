"""What lets a step be replayed from a CUDA graph, and the refusals of one that would go wrong."""

import operator
import warnings
from typing import Any

import torch
from torch import Tensor

from sparse_linear._core import streams
from sparse_linear._core.arguments import Clock, DenseGradient
from sparse_linear._core.kernels import kernels_for
from sparse_linear._core.slots import memory_of, slot_of
from sparse_linear._gpu.gradients import refuse_if_from_before_the_capture
from sparse_linear.optim._optimizer import Optimizer, before_step
from sparse_linear.optim._options import Group, check_numbers
from sparse_linear.optim._updaters import Held, KernelUpdater, Queue, Request, Rules, rate_of

# The others are for schedulers and users, and no step reads them.
_FROZEN_OPTIONS = {
    *("updates", "weight_decay", "decoupled_weight_decay", "maximize", "eps", "betas", "amsgrad"),
    *("momentum", "dampening", "nesterov", "lr_decay", "rowwise"),
}
_WARM_UP_ADVICE = "Take at least one step, with a gradient for each parameter, before the capture."


class CapturableGroup(dict[str, Any]):
    """A parameter group that copies each new learning rate to its GPUs, where replays read it."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._rates: dict[torch.device, Tensor] = {}
        self.was_captured = False

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __setitem__(self, name: str, value: Any) -> None:
        old = self.get(name)
        if name == "lr" and self._rates and not isinstance(value, Tensor):
            self._send_rate(value)
        super().__setitem__(name, value)
        if self.was_captured and _is_frozen(name, old, value):
            _warn_of_stale_graph(f"this change of {name}")

    def update(self, *others: Any, **options: Any) -> None:
        for name, value in dict(*others, **options).items():
            self[name] = value

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def lr_for(self, parameter: Tensor) -> Tensor:
        """The learning rate on the parameter's GPU."""
        for name in _FROZEN_OPTIONS.intersection(self):
            values = self[name] if name == "betas" else [self[name]]
            if any(isinstance(value, Tensor) for value in values):
                raise ValueError(f"with capturable=True only lr can be a tensor, but {name} is one")
        lr = self["lr"]
        if isinstance(lr, Tensor):
            if lr.device != parameter.device or lr.dtype not in (torch.float32, torch.float64):
                raise ValueError(
                    f"with capturable=True, lr must be a number, or a float32 or float64 tensor on "
                    f"{parameter.device}, but is {lr.dtype} on {lr.device}"
                )
            return lr.detach()
        if (rate := self._rates.get(parameter.device)) is None:
            if streams.is_capturing():
                raise RuntimeError(f"the learning rate is not on the GPU yet. {_WARM_UP_ADVICE}")
            with torch.inference_mode(False):
                rate = torch.full((), rate_of(self), dtype=torch.float64, device=parameter.device)
            self._rates[parameter.device] = rate
        return rate

    def _send_rate(self, lr: float) -> None:
        if streams.is_capturing():
            raise RuntimeError(
                "the learning rate was set during a capture, so every replay would set it to this "
                "one value. Step the scheduler between replays."
            )
        check_numbers({"lr": lr})
        for rate in self._rates.values():
            streams.record_use(rate)
            rate.fill_(rate_of({"lr": lr}))


def _is_frozen(name: str, old: Any, new: Any) -> bool:
    """Whether a graph would go on with the old value."""
    if isinstance(old, Tensor) or isinstance(new, Tensor):
        return old is not new and (name == "lr" or name in _FROZEN_OPTIONS)
    return name in _FROZEN_OPTIONS and old != new


def _warn_of_stale_graph(change: str) -> None:
    warnings.warn(
        f"a CUDA graph that was captured before {change} will not follow it. Only the value of "
        "the learning rate can change between replays. Do not replay it, but capture it again.",
        stacklevel=3,
    )


def observe(optimizer: Optimizer, event: str) -> None:
    groups = optimizer.param_groups
    if event == "groups":
        _adopt(groups)
    was_captured = any(getattr(group, "was_captured", False) for group in groups)
    if was_captured and event in ("add_param_group", "load_state_dict"):
        _warn_of_stale_graph(f"{event}()")


def _adopt(groups: list[Group]) -> None:
    for number, group in enumerate(groups):
        if group.get("capturable") and not isinstance(group, CapturableGroup):
            groups[number] = CapturableGroup(group)


def watch_steps() -> None:
    """A process that has not used a GPU is spared the check."""
    if _check_if_capturing not in before_step:
        before_step.append(_check_if_capturing)


def _check_if_capturing(groups: list[Group]) -> None:
    for group in groups if streams.is_capturing() else ():
        for parameter in (p for p in group["params"] if p.grad is not None):
            _check_can_capture(group, memory_of(parameter))
            if (slot := slot_of(parameter)) is not None and slot.gets_rows:
                refuse_if_from_before_the_capture(parameter)


def captured_updater(request: Request) -> "CapturedUpdater | None":
    if not streams.is_on_gpu(request.parameter):
        return None
    watch_steps()
    _check_if_capturing(request.groups)
    return CapturedUpdater(request) if request.settings.is_capturable else None


class CapturedUpdater(KernelUpdater):
    """The kernels read the learning rate and the count of steps from the GPU."""

    def __init__(self, request: Request) -> None:
        _adopt(request.groups)  # the option may have been set since the optimizer was made
        parameters = request.group["params"]
        self._group: Any = next(group for group in request.groups if group["params"] is parameters)
        before = request.held()
        super().__init__(request._replace(needs_kernels=True), request.parameter.device)
        if streams.is_capturing() and not all(map(operator.is_, before, request.held())):
            raise RuntimeError(f"every replay would make the state afresh. {_WARM_UP_ADVICE}")
        self._counts, self.has_counter = self.has_counter, True

    def checked(self, held: Held, gradient: Tensor) -> Any:
        rows = super().checked(held, gradient)
        return None if rows is None else (rows, self._group.lr_for(held[0]))

    def apply(
        self, held: Held, gradient: Any, rules: Rules, queue: Queue, wrappers: Held = ()
    ) -> str | None:
        rows, lr = gradient
        self._group.was_captured |= streams.is_capturing()
        is_lazy = self.is_lazy and type(rows) is not DenseGradient
        rule = rules.at(1.0, self.has_started + 1, is_lazy, self.is_rowwise)  # the clock paces it
        schedule = rules.schedule._replace(corrects_eps=not is_lazy)
        clock = Clock(lr, held[4] if self._counts else None, schedule)
        return self.update((*held[:4], clock), rows, rule, is_lazy)


def _check_can_capture(group: Group, parameter: Tensor) -> None:
    if not group.get("capturable"):
        raise RuntimeError(
            "this step cannot be captured: every replay would repeat its learning rate and step "
            "number. Use SGD, Adagrad, Adam or AdamW with capturable=True and updates='dense' or "
            "'lazy', or call step() between replays."
        )
    if not streams.is_on_gpu(parameter) or not hasattr(kernels_for(parameter), "module"):
        raise RuntimeError(
            "a step can be captured only for ordinary tensors on a GPU where the CUDA kernels are "
            f"in use, but a parameter is a {type(parameter).__name__} on {parameter.device}. "
            "`python -m sparse_linear` tells whether they are."
        )
