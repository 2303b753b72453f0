"""What lets a step be replayed from a CUDA graph, and the refusals of one that would go wrong."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from sparse_linear import _streams
from sparse_linear._backends import backend_for
from sparse_linear._backends.reference import REFERENCE
from sparse_linear._training.accumulation import (
    is_written_by_a_graph,
    refuse_if_from_before_the_capture,
)
from sparse_linear._training.guard import plain_of
from sparse_linear.optim._options import Group, check_numbers, rate_of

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
        if name == "lr" and not isinstance(value, Tensor):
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

    def is_in_use(self) -> bool:
        return bool(self["capturable"]) and any(map(_streams.is_on_gpu, self["params"]))

    def on_host(self) -> Group:
        """The options as numbers, with a stand-in for a rate that only the GPU may read."""
        for name in _FROZEN_OPTIONS.intersection(self):
            values = self[name] if name == "betas" else [self[name]]
            if any(isinstance(value, Tensor) for value in values):
                raise ValueError(f"with capturable=True only lr can be a tensor, but {name} is one")
        return self | {"lr": 1.0} if isinstance(self["lr"], Tensor) else self

    def lr_for(self, parameter: Tensor) -> Tensor | None:
        """The learning rate on the parameter's GPU, if it has one."""
        if not _streams.is_on_gpu(parameter):
            return None
        lr = self["lr"]
        if isinstance(lr, Tensor):
            if lr.device != parameter.device or lr.dtype not in (torch.float32, torch.float64):
                raise ValueError(
                    f"with capturable=True, lr must be a number, or a float32 or float64 tensor on "
                    f"{parameter.device}, but is {lr.dtype} on {lr.device}"
                )
            return lr.detach()
        if (rate := self._rates.get(parameter.device)) is None:
            if _streams.is_capturing():
                raise RuntimeError(f"the learning rate is not on the GPU yet. {_WARM_UP_ADVICE}")
            with torch.inference_mode(False):
                rate = torch.full((), rate_of(self), dtype=torch.float64, device=parameter.device)
            self._rates[parameter.device] = rate
        return rate

    def _send_rate(self, lr: float) -> None:
        if self._rates and _streams.is_capturing():
            raise RuntimeError(
                "the learning rate was set during a capture, so every replay would set it to this "
                "one value. Step the scheduler between replays."
            )
        if self._rates:
            check_numbers({"lr": lr})
        for rate in self._rates.values():
            _streams.record_use(rate)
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


def warn_if_captured(groups: list[Group], change: str) -> None:
    if any(isinstance(group, CapturableGroup) and group.was_captured for group in groups):
        _warn_of_stale_graph(change)


def warn_if_replays_lose_a_gradient(parameters: Iterable[Tensor]) -> None:
    if not _streams.is_capturing() and any(map(is_written_by_a_graph, parameters)):
        warnings.warn(
            "zeroing a sparse gradient frees the memory that a CUDA graph writes it to, so later "
            "replays will not train this weight. Each replay overwrites the gradient: do not call "
            "zero_grad() between them.",
            stacklevel=3,
        )


def adopt(groups: list[Group]) -> None:
    for number, group in enumerate(groups):
        if group.get("capturable") and not isinstance(group, CapturableGroup):
            groups[number] = CapturableGroup(group)


def begin(groups: list[Group], is_prepared: Callable[[Group, Tensor], bool]) -> None:
    """Raises unless replays of the step that is being captured will be right."""
    for group in groups:
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            _check_can_capture(group, plain_of(parameter))
            refuse_if_from_before_the_capture(parameter)
            if not is_prepared(group, parameter):
                raise RuntimeError(f"every replay would make the state afresh. {_WARM_UP_ADVICE}")
    for group in groups:
        if isinstance(group, CapturableGroup):
            group.was_captured = True


def _check_can_capture(group: Group, parameter: Tensor) -> None:
    if not group.get("capturable"):
        raise RuntimeError(
            "this step cannot be captured: every replay would repeat its learning rate and step "
            "number. Use SGD, Adagrad, Adam or AdamW with capturable=True and updates='dense' or "
            "'lazy', or call step() between replays."
        )
    if not _streams.is_on_gpu(parameter) or backend_for(parameter) is REFERENCE:
        raise RuntimeError(
            "a step can be captured only for ordinary tensors on a GPU where the CUDA kernels are "
            f"in use, but a parameter is a {type(parameter).__name__} on {parameter.device}. "
            "`python -m sparse_linear` tells whether they are."
        )
