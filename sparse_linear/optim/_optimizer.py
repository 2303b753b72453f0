"""What the optimizers share: routing each parameter, its state, and checkpoints."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sparse_linear._backends import ORDINARY_TYPES, backend_for
from sparse_linear._backends.arguments import RowSparse, Rule, WeightAndMoments
from sparse_linear._backends.devices import on_huge_pages
from sparse_linear._compat import quiet_unless_observed
from sparse_linear._native import cpu_module
from sparse_linear._training.backlog import Backlog, backlogs, flush_those_of_others
from sparse_linear._training.row_gradient import as_matrix, rows_of
from sparse_linear.optim import _deferral

Group: TypeAlias = dict[str, Any]
State: TypeAlias = dict[str, Any]
Names: TypeAlias = tuple[str | None, str | None, str | None]

_CPU = torch.device("cpu")
_UPDATES = ("dense", "deferred", "lazy")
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
        self._backlogs: dict[Tensor, Backlog] = {}
        self._deferrable: _deferral.Owners | None = None
        super().__init__(params, defaults | {"updates": updates})
        if updates == "deferred":  # now, or the first step would seem slow
            self._deferrable = _deferral.Owners()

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
        """Brings deferred rows up to date. Call it before reading or writing a weight directly."""
        for parameter in list(self._backlogs):
            self._stop_deferring(parameter)
        flush_those_of_others(self)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            _check_mode(self.defaults | param_group)
        super().add_param_group(param_group)
        self._deferrable = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step. If it raises because of an option or a gradient, nothing has changed."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if backlogs:
            flush_those_of_others(self)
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
        return loss

    step = quiet_unless_observed(step, flush_those_of_others)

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
            moments = self.state.get(parameter, {})
            has_wider_state = False
            for name in names:
                if (moment := moments.get(name)) is not None:
                    _check_moment(name, moment, parameter)
                    has_wider_state = moment.dtype != parameter.dtype
            if gradient.shape != parameter.shape or gradient.dtype != parameter.dtype:
                raise ValueError(
                    f"a {parameter.dtype} parameter of shape {tuple(parameter.shape)} has a "
                    f"{gradient.dtype} gradient of shape {tuple(gradient.shape)}"
                )
            if has_wider_state or gradient.layout != torch.strided:
                sparse.append((parameter, rows_of(gradient)))
            else:
                dense.setdefault(self._fused(group, parameter, gradient), []).append(parameter)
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
        if self._backlogs:
            self._stop_deferring(parameter)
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
        weight = parameter if parameter.is_contiguous() else parameter.contiguous()
        moments = [self._row_moment(group, state, name, weight) for name in names]
        tensors = WeightAndMoments(as_matrix(weight), *moments)

        every_row = group["updates"] != "lazy" and not _deferral.has_no_drift(tensors, rule)
        if (
            every_row
            and group["updates"] == "deferred"
            and self._defers(parameter, tensors, gradient, rule)
        ):
            self._step_deferred(tensors, gradient, rule)
        else:
            self._stop_deferring(parameter)
            backend_for(weight).update(tensors, gradient, rule, every_row)
        if weight is not parameter:
            parameter.copy_(weight)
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
        elif moment.dtype != dtype or not moment.is_contiguous():
            moment = state[name] = moment.to(dtype).contiguous()
        return as_matrix(moment)

    def _defers(
        self, parameter: Tensor, tensors: WeightAndMoments, gradient: RowSparse, rule: Rule
    ) -> bool:
        is_deferring = parameter.data_ptr() in backlogs
        if tensors.weight is not parameter or type(parameter) not in ORDINARY_TYPES:
            return False
        if not _deferral.pays(parameter, gradient.row_ids.shape[0], is_deferring):
            return False
        if self._deferrable is None:
            self._deferrable = _deferral.Owners()
        return self._deferrable.is_only_our_weight(parameter) and _deferral.can_defer(tensors, rule)

    def _step_deferred(self, tensors: WeightAndMoments, gradient: RowSparse, rule: Rule) -> None:
        parameter = tensors.weight
        backlog = self._backlogs.get(parameter)
        if backlog is None or not (backlog.follows(tensors) and backlog.step(gradient, rule)):
            self._stop_deferring(parameter)
            backlog = self._backlogs[parameter] = Backlog(tensors, self)
            backlog.step(gradient, rule)

    def _stop_deferring(self, parameter: Tensor) -> None:
        if backlog := self._backlogs.get(parameter):
            backlog.flush()
            del self._backlogs[parameter]

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of the same optimizer in torch.optim."""
        pairs = list(zip(self.param_groups, state_dict["param_groups"], strict=False))
        saved = []
        for group, saved_group in pairs:
            _check_mode(group | saved_group)
            for parameter, key in zip(group["params"], saved_group["params"], strict=False):
                saved.append((parameter, state_dict["state"].get(key, {})))
        self.flush()
        super().load_state_dict(state_dict)

        for group, (before, _) in zip(self.param_groups, pairs, strict=True):
            group.update(before | group)
        for parameter, state in saved:
            for name, moment in state.items():
                # The base class has rounded these to the parameter's type.
                is_wide = isinstance(moment, Tensor) and moment.dtype == torch.float32
                if is_wide and name != "step" and parameter.dtype in _HALVES:
                    self.state[parameter][name] = moment.to(parameter.device)

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._backlogs, self._deferrable = {}, None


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
    for name in ("lr", "eps", "weight_decay", "momentum", "lr_decay"):
        if name in group and not 0 <= group[name] < math.inf:
            raise ValueError(f"{name} must be finite and not negative, but is {group[name]}")
    if "betas" in group:
        first, second = group["betas"]
        if not (0 <= first < 1 and 0 <= second < 1):
            raise ValueError(f"betas must be in [0, 1), but are {group['betas']}")


def _check_moment(name: str | None, moment: Tensor, parameter: Tensor) -> None:
    if moment.shape != parameter.shape or moment.device != parameter.device:
        raise ValueError(
            f"a parameter is {tuple(parameter.shape)} on {parameter.device}, but its {name} is "
            f"{tuple(moment.shape)} on {moment.device}. Make the optimizer after moving the model, "
            "and transpose any state that was saved with nn.Linear."
        )
