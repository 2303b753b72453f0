"""What the optimizers share: routing each parameter, its state, and checkpoints."""

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sparse_linear._backends import ORDINARY_TYPES
from sparse_linear._backends.arguments import RowSparse, Rule, WeightAndMoments
from sparse_linear._backends.devices import on_huge_pages
from sparse_linear._batch.validation import refuse_tracing
from sparse_linear._compat import quiet_unless_observed
from sparse_linear._native import cpu_module
from sparse_linear._training import guard, views
from sparse_linear._training.row_gradient import rows_of
from sparse_linear._training.state import WeightState, state_of, track
from sparse_linear._training.update import update_now

Group: TypeAlias = dict[str, Any]
State: TypeAlias = dict[str, Any]
Names: TypeAlias = tuple[str | None, str | None, str | None]

_CPU = torch.device("cpu")
_UPDATES = ("dense", "deferred", "lazy")
# A schedule that ends at zero may be left a little below it.
_ROUNDING = 1e-9
_LEAST = dict.fromkeys(("lr", "weight_decay", "momentum", "lr_decay"), -_ROUNDING) | {"eps": 0.0}
_HALVES = (torch.float16, torch.bfloat16)


class Optimizer(torch.optim.Optimizer):
    """Sends dense gradients to PyTorch's implementation, and row-sparse ones to the kernels."""

    _FUSED_DEVICES: ClassVar[tuple[str, ...]] = ("cpu", "cuda")
    _COUNTS_STEPS: ClassVar[bool] = True

    def __init__(
        self,
        like: Callable[..., torch.optim.Optimizer],
        params: ParamsT,
        updates: str,
        **options: Any,
    ) -> None:
        _check_mode(options | {"updates": updates})
        defaults = like([torch.empty(0, device="cpu")], **options).defaults  # PyTorch checks them
        self._weight_states: dict[Tensor, WeightState] = {}
        super().__init__(params, defaults | {"updates": updates})

    def _moment_names(self, group: Group) -> Names:
        """The keys, in a parameter's state, of the moments of `WeightAndMoments`."""
        raise NotImplementedError

    def _initial_moment(self, group: Group) -> float:
        return 0.0

    def _rule(self, group: Group, step: int) -> Rule:
        """Step number `step`, counted from 1."""
        raise NotImplementedError

    def _step_dense(self, group: Group, parameters: list[Tensor], fused: bool | None) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Brings every deferred row up to date now, rather than when it is next used."""
        self._interrupt("flush()")

    def pending_steps(self, weight: Tensor) -> int:
        """The number of steps since all the rows of this parameter were last up to date."""
        if not isinstance(weight, Tensor):
            raise TypeError(f"expected a parameter, but got {type(weight).__name__}")
        if not any(weight is parameter for parameter in self._parameters()):
            raise ValueError(
                f"this tensor of shape {tuple(weight.shape)} is not one of the optimizer's "
                "parameters. Pass the parameter itself, such as layer.weight."
            )
        state = state_of(weight)
        return 0 if state is None or id(weight) not in guard.posts else state.pending_steps

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])

    def _interrupt(self, cause: str) -> None:
        for parameter in self._parameters():
            guard.interrupt(parameter, cause)

    def _weight_state(self, parameter: Tensor) -> WeightState:
        if (state := self._weight_states.get(parameter)) is None:
            state = self._weight_states[parameter] = track(parameter)
        return state

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            _check_mode(self.defaults | param_group)
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step. If it raises because of an option or a gradient, nothing has changed."""
        refuse_tracing("a step of sl.optim")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.set_grad_enabled(False):
            for group, sparse, dense in [self._checked_work(group) for group in self.param_groups]:
                for parameter, gradient in sparse:
                    self._step_rows(group, parameter, gradient)
                changed = [parameter for parameter, _ in sparse]
                for fused, parameters in dense.items():
                    for parameter in parameters:
                        self._prepare_dense(group, parameter, fused)
                    self._step_dense(group, parameters, fused)
                    changed += parameters
                torch.autograd.graph.increment_version(changed)  # no fused kernel does
        for weight, state in self._weight_states.items():  # last, as a warning may be raised
            state.warn_if_off(weight)
        return loss

    step = quiet_unless_observed(step)

    def _checked_work(
        self, group: Group
    ) -> tuple[Group, list[tuple[Tensor, RowSparse]], dict[bool | None, list[Tensor]]]:
        _check_mode(group)
        _check_numbers(group)
        sparse, names = [], self._moment_names(group)
        dense: dict[bool | None, list[Tensor]] = {}
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is None:
                continue
            moments, like = self.state.get(parameter, {}), guard.unguarded(parameter)
            has_wider_state = False
            for name in names:
                if (moment := moments.get(name)) is not None:
                    moment = guard.unguarded(moment)
                    _check_moment(name, moment, like)
                    has_wider_state = moment.dtype != like.dtype
            if gradient.shape != like.shape or gradient.dtype != like.dtype:
                raise ValueError(
                    f"a {parameter.dtype} parameter of shape {tuple(parameter.shape)} has a "
                    f"{gradient.dtype} gradient of shape {tuple(gradient.shape)}"
                )
            if has_wider_state or gradient.layout != torch.strided:
                sparse.append((parameter, rows_of(gradient)))
            else:
                dense.setdefault(self._fused(group, like, gradient), []).append(parameter)
        return group, sparse, dense

    def _fused(self, group: Group, parameter: Tensor, gradient: Tensor) -> bool | None:
        if group["fused"] is not None or group["foreach"] is not None:
            return bool(group["fused"])
        can_fuse = (
            type(parameter) in ORDINARY_TYPES
            and parameter.is_floating_point()
            and parameter.is_contiguous()
            and gradient.is_contiguous()
            and (parameter.is_cpu or parameter.device.type in self._FUSED_DEVICES)
        )
        return can_fuse or None

    def _prepare_dense(self, group: Group, parameter: Tensor, fused: bool | None) -> None:
        if group["updates"] == "deferred" and parameter.dim() == 2:
            self._weight_state(parameter).before_dense_step(parameter)
        state = self.state.get(parameter, {})
        for name in self._moment_names(group) if fused and parameter.is_contiguous() else ():
            if (moment := state.get(name)) is not None and not moment.is_contiguous():
                state[name] = moment.contiguous()  # fused kernels ignore strides
        if not self._COUNTS_STEPS:
            return
        state = self.state[parameter]
        _step_counter(state, parameter.device if fused else _CPU)
        for name in self._moment_names(group):
            if name is not None and name not in state:
                start = self._initial_moment(group)
                fill = complex(start, start) if parameter.is_complex() else start
                state[name] = torch.full_like(parameter, fill)

    def _step_rows(self, group: Group, parameter: Tensor, gradient: RowSparse) -> None:
        state, names = self.state[parameter], self._moment_names(group)
        counter = _step_counter(state, _CPU) if self._COUNTS_STEPS else None
        taken = state.get(names[0]) is not None if counter is None else counter.item()
        rule = self._rule(group, int(taken) + 1)
        like = guard.unguarded(parameter)
        moments = [self._row_moment(group, state, name, like) for name in names]
        del like  # it would count as a view
        tensors = WeightAndMoments(parameter, *moments)
        if group["updates"] == "deferred":
            self._weight_state(parameter).step(tensors, gradient, rule)
        else:
            update_now(tensors, gradient, rule, is_lazy=group["updates"] == "lazy")
        if counter is not None:  # last, so that a step which found no memory can be tried again
            cpu_module.increment(counter)

    def _row_moment(
        self, group: Group, state: State, name: str | None, weight: Tensor
    ) -> Tensor | None:
        if name is None:
            return None
        dtype = torch.float32 if weight.dtype in _HALVES else weight.dtype
        moment: Tensor | None = state.get(name)
        if moment is None:
            moment = weight.new_empty(weight.shape, dtype=dtype)
            if moment.is_cpu and type(moment) is Tensor and moment.dim() > 0:
                on_huge_pages(moment)
            moment = state[name] = moment.fill_(self._initial_moment(group))
        elif (like := guard.unguarded(moment)).dtype != dtype or not like.is_contiguous():
            moment = state[name] = moment.to(dtype).contiguous()
        return moment

    def state_dict(self) -> dict[str, Any]:
        self._interrupt("state_dict()")
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of the same optimizer in torch.optim."""
        pairs = list(zip(self.param_groups, state_dict["param_groups"], strict=False))
        saved = []
        for group, saved_group in pairs:
            _check_mode(group | saved_group)
            for parameter, key in zip(group["params"], saved_group["params"], strict=False):
                saved.append((parameter, state_dict["state"].get(key, {})))
        self._interrupt("load_state_dict()")
        super().load_state_dict(state_dict)

        for group, (before, _) in zip(self.param_groups, pairs, strict=True):
            group.update(before | group)
        for parameter, state in saved:
            for name, moment in state.items():
                # The base class has rounded these to the parameter's type.
                is_wide = isinstance(moment, Tensor) and moment.dtype == torch.float32
                if is_wide and name != "step" and parameter.dtype in _HALVES:
                    self.state[parameter][name] = moment.to(parameter.device)
        for group in self.param_groups:
            if group["updates"] == "deferred":
                self._take_over_moments(group)

    def _take_over_moments(self, group: Group) -> None:
        """Memory that a file or another library lends could be seen past the guard."""
        for parameter in group["params"]:
            state = self.state.get(parameter, {})
            for name in self._moment_names(group):
                if type(moment := state.get(name)) is Tensor and not views.is_own(moment):
                    state[name] = moment.clone()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_weight_states", {})


def _step_counter(state: State, device: torch.device) -> Tensor:
    """A tensor as in torch.optim, on the device where it can be read without waiting."""
    counter = state.get("step", 0)
    if (
        not isinstance(counter, Tensor)
        or counter.device != device
        or counter.dtype != torch.float32
    ):
        counter = state["step"] = torch.as_tensor(counter, dtype=torch.float32, device=device)
    return counter


def _check_mode(group: Group) -> None:
    if group["updates"] not in _UPDATES:
        raise ValueError(f"updates must be one of {_UPDATES}, but is {group['updates']!r}")
    if group.get("capturable") or group.get("differentiable"):
        raise ValueError(
            "capturable=True and differentiable=True are not supported. "
            "Use torch.optim, with sparse_grad=False."
        )


def _check_numbers(group: Group) -> None:
    """A scheduler or the user may have changed any of them."""
    for name, least in _LEAST.items():
        if name in group and not least <= group[name] < math.inf:
            raise ValueError(f"{name} must be finite and not negative, but is {group[name]}")
    if "betas" in group:
        first, second = group["betas"]
        if not (-_ROUNDING <= first < 1 and -_ROUNDING <= second < 1):
            raise ValueError(f"betas must be in [0, 1), but are {group['betas']}")


def _check_moment(name: str | None, moment: Tensor, parameter: Tensor) -> None:
    if moment.shape != parameter.shape or moment.device != parameter.device:
        raise ValueError(
            f"a parameter is {tuple(parameter.shape)} on {parameter.device}, but its {name} is "
            f"{tuple(moment.shape)} on {moment.device}. Make the optimizer after moving the model, "
            "and transpose any state that was saved with nn.Linear."
        )
