"""What the optimizers share. A step is two loops: check every parameter, then apply all."""

import itertools
import operator
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from sparse_linear._core.arguments import Factors
from sparse_linear._core.kernels import traced_kernels
from sparse_linear._core.native import HAS_KERNELS, cpu_module, fingerprint
from sparse_linear._core.private import (
    increment_version,
    is_profiling,
    not_compiled,
    subclasses_ignored,
)
from sparse_linear._core.slots import Slot, settle, slots
from sparse_linear._core.validation import refuse_tracing
from sparse_linear._layers import resize
from sparse_linear._ops.gradient import FactoredGradient
from sparse_linear.optim import _checkpoint
from sparse_linear.optim._interrupts import run_whole
from sparse_linear.optim._options import Group, can_change_unseen, check_mode, check_numbers
from sparse_linear.optim._updaters import (
    HALVES,
    Held,
    Names,
    ParameterUpdater,
    Queue,
    Request,
    Rules,
    Settings,
    State,
    make_updater,
    rate_of,
)

_Work: TypeAlias = tuple[ParameterUpdater, Held, Any, Rules]  # with the checked gradient
_EMPTY_SLOT = Slot()
_NO_STATE: State = {}
_gradient_of = operator.attrgetter("grad")

# Leaves add to these. An observer is told what is about to change, or just has.
observers: list[Callable[["Optimizer", str], None]] = []
before_step: list[Callable[[list[Group]], None]] = []


def _is_usual(gradient: Tensor) -> bool:
    """Whether a repeated step takes one like it. Offering any other would only lose time."""
    if type(gradient) is FactoredGradient:
        return gradient.terms.dense is None and len(gradient.terms.shape) == 2
    return type(gradient) is Tensor and not gradient.is_sparse


def _apply(work: Iterable[_Work], queue: Queue = None) -> list[str]:
    complaints = []
    for updater, held, gradient, rules in work:
        if complaint := updater.apply(held, gradient, rules, queue):
            complaints.append(complaint)
    return complaints


def _apply_to_many_tables(work: list[_Work]) -> list[str]:
    """Neighbours with factored gradients share a native call, whose threads take whole weights."""
    complaints = []
    for are_factored, neighbours in itertools.groupby(work, lambda each: type(each[2]) is Factors):
        queue: Queue = [] if are_factored else None
        complaints += _apply(neighbours, queue)
        if queue:
            are_taken = cpu_module.update_all(*queue)
            outcomes = zip(queue, are_taken, strict=True)
            refused = [step.take_afresh for step, is_taken in outcomes if not is_taken]
            queue.clear()  # its tensors would pass for a user's views
            complaints += filter(None, (take_afresh() for take_afresh in refused))
    return complaints


class Optimizer(torch.optim.Optimizer):
    _COUNTS_STEPS: ClassVar[bool] = True
    _OWN_OPTIONS: ClassVar[tuple[str, ...]] = ()  # torch.optim has none of these, which is False
    _FUSED_DEVICES: ClassVar[tuple[str, ...]] = ()  # torch.optim's. If none, it has no such class
    _TORCH_OPTIONS: ClassVar[tuple[str, ...]] = ()  # those that only its function there takes

    _slots: dict[int, Slot]
    _may_repeat: bool  # native code could have taken the last step

    def _moment_names(self, group: Group) -> Names:
        """The keys, in a parameter's state, of the moments of `WeightAndMoments`."""
        raise NotImplementedError

    def _rules(self, group: Group) -> Rules:
        raise NotImplementedError

    def _step_by_torch(self, group: Group, lists: list[Any], **options: Any) -> None:
        """`lists` has the parameters, their gradients, each of three moments, and the counts."""
        raise NotImplementedError

    def _check_complete(self, state: State, names: Iterable[str | None]) -> None:
        """Part of a state, with zeros for the rest, would make huge steps."""
        present = [name for name, value in state.items() if value is not None]
        missing = [name for name in (*names, "step") if name is not None and name not in present]
        if present and missing and float(state.get("step", 1)) != 0:
            raise ValueError(
                f"a parameter's state has {present}, but {type(self).__name__} also needs "
                f"{missing}. Give it all of that state, or none of it to start afresh."
            )

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        if traced_kernels() is not None:
            refuse_tracing("a step of sl.optim")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for check in before_step:
            check(self.param_groups)
        if not self.state and _checkpoint.is_step_to_see_the_state(self.param_groups):
            return self._make_state(p for p in self._parameters() if p.grad is not None)
        if self._may_repeat and cpu_module.repeat_step(
            self.param_groups,
            self._checked,
            self.state,
            self._slots,
            FactoredGradient,
            increment_version,
        ):
            return loss

        work: list[_Work] = []
        stepped = []
        states: Mapping[Tensor, State] = self.state
        new_states: dict[Tensor, State] = {}
        is_atomic, may_repeat, factored = True, HAS_KERNELS, 0
        for group in self.param_groups:
            settings, rules = self._checked(group)
            with subclasses_ignored():
                gradients = [*map(_gradient_of, group["params"])]
            for parameter, gradient in zip(group["params"], gradients):  # noqa: B905
                if gradient is None:
                    continue
                state = states.get(parameter, _NO_STATE)
                held = (parameter, *map(state.get, settings.keys))  # type: ignore[arg-type]
                updater: Any = self._slots.get(id(parameter), _EMPTY_SLOT).updater
                is_ours = updater.settings is settings or updater.settings == settings
                if not is_ours or (checked := updater.checked(held, gradient)) is None:
                    request = self._request(settings, group, parameter, state, gradient)
                    updater = request.slot.updater = make_updater(request)
                    new_states[parameter], held = request.state, request.held()
                    states = ChainMap(new_states, self.state)  # it may be listed twice
                    checked = updater.checked(held, gradient)
                is_atomic &= updater.is_atomic
                may_repeat = may_repeat and updater.repeat is not None and _is_usual(gradient)
                factored += type(checked) is Factors
                work.append((updater, held, checked, rules))
                stepped.append(parameter)

        increment_version(stepped)  # no fused kernel does
        # A parameter that is listed twice must be counted before its second rule is chosen.
        are_distinct = (may_repeat or factored > 1) and len({*map(id, stepped)}) == len(stepped)
        self._may_repeat = may_repeat and are_distinct
        apply = _apply_to_many_tables if factored > 1 and are_distinct else _apply
        if is_atomic and not new_states:
            complaints = apply(work)
        else:
            complaints = run_whole(self._save_and_apply, new_states, work, apply)
        for complaint in complaints:  # last, as a warning may be raised
            warnings.warn(complaint, stacklevel=3)
        return loss

    _observed_step = torch.optim.Optimizer.profile_hook_step(_step)
    _uncompiled_step = not_compiled(_observed_step)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step. If it raises because of an option or a gradient, nothing has changed."""
        if torch.compiler.is_compiling():  # Dynamo would skip a frame that does not name torch
            return self._uncompiled_step(closure)
        # PyTorch's wrapper is slow. These private names end when it is cheap with nobody watching.
        is_observed = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_post_hooks
            or len(_global_optimizer_pre_hooks) > 1  # one is ours, for other optimizers
            or is_profiling()
        )
        step = self._observed_step if is_observed else self._step
        return step() if closure is None else step(closure=closure)

    step.hooked = True  # type: ignore[attr-defined]  # tells PyTorch not to wrap it

    @torch.no_grad()
    def _save_and_apply(
        self, new_states: dict[Tensor, State], work: list[_Work], apply: Callable[..., list[str]]
    ) -> list[str]:
        for parameter, state in new_states.items():
            if state:
                self.state[parameter].update(state)
        complaints = apply(work)
        self._hand_to_torch(work)
        return complaints

    def _hand_to_torch(self, work: list[_Work]) -> None:
        by_torch: dict[tuple[int, bool | None], tuple[Group, list[Tensor]]] = {}
        for updater, (parameter, *_), _, rules in work:
            if (fused := updater.torch_fuses) is not NotImplemented:
                group = rules.group
                by_torch.setdefault((id(group), fused), (group, []))[1].append(parameter)
        for (_, fused), (group, parameters) in by_torch.items():
            states = [self.state.get(parameter, _NO_STATE) for parameter in parameters]
            keys = (*self._moment_names(group), "step")
            kept = ([state.get(key) for state in states] if key else [] for key in keys)
            lists = [parameters, [*map(_gradient_of, parameters)], *kept]
            options = {name: group[name] for name in (*self._TORCH_OPTIONS, "maximize", "foreach")}
            # PyTorch's fused kernels take a rate that is a tensor only of some types and devices.
            self._step_by_torch(group, lists, lr=rate_of(group), fused=fused, **options)

    def _checked(self, group: Group) -> tuple[Settings, Rules]:
        """Checks the options, unless they are the very objects that passed last time."""
        options = fingerprint(*group.values())
        if (known := self._checked_groups.get(id(group))) and known[0] == options:
            return known[1]
        check_mode(group)
        check_numbers(group)
        decided = self._read_settings(group), self._rules(group)
        if not can_change_unseen(group):
            self._checked_groups[id(group)] = options, decided, [*group.values()]  # keeps their ids
        return decided

    def _read_settings(self, group: Group) -> Settings:
        is_rowwise = bool(group.get("rowwise"))
        is_chosen = group.get("fused") is not None or group.get("foreach") is not None
        return Settings(
            id(group),
            (*self._moment_names(group), "step"),
            group["updates"],
            bool(group.get("fused")) if is_chosen else None,
            bool(group.get("capturable")),
            is_rowwise,
            float(group.get("initial_accumulator_value", 0)),
            self._COUNTS_STEPS,
            () if is_rowwise else self._FUSED_DEVICES,
        )

    def _request(
        self, settings: Settings, group: Group, parameter: Tensor, state: State, gradient: Any
    ) -> Request:
        for tensor in (parameter, *state.values()):
            settle(tensor, "another optimizer's step, or a change of state or options")
        if id(parameter) in resize.grown:
            resize.grow_state(self)
        self._check_complete(state, settings.keys[:2])  # the third, a maximum, can start late
        _checkpoint.check_moments(state, settings, parameter, parameter.device)
        if id(parameter) not in self._slots:
            self._hold_parameters()
        slot = self._slots[id(parameter)]
        return Request(settings, self.param_groups, group, slot, parameter, dict(state), gradient)

    def _make_state(self, parameters: Iterable[Tensor]) -> None:
        wanted = set(parameters)
        for group in self.param_groups:
            for parameter in filter(wanted.__contains__, group["params"]):
                state = self.state[parameter]
                request = self._request(self._checked(group)[0], group, parameter, state, None)
                make_updater(request._replace(needs_kernels=not parameter.is_complex()))
                state.update(request.state)

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])

    def _hold_parameters(self) -> None:
        """Called whenever the groups or their parameters have changed."""
        # Hashing a tensor is slow, so the key is its id, which the list keeps from being reused.
        self._held = [*self._parameters()]
        self._may_repeat = False
        self._slots = {id(p): slots.setdefault(id(p), Slot()) for p in self._held}
        self._checked_groups: dict[int, tuple[object, tuple[Settings, Rules], list[object]]] = {}
        for group in self.param_groups:
            for parameter in group["params"]:
                self._slots[id(parameter)].needs_rows = group.get("updates", "dense") != "dense"
        self._tell("groups")

    def _tell(self, event: str) -> None:
        for observer in observers:
            observer(self, event)

    def _settle(self, cause: str) -> None:
        for parameter in self._parameters():
            settle(parameter, cause)

    def flush(self) -> None:
        """Brings every deferred row up to date now, rather than when it is next used."""
        self._settle("flush()")

    def pending_steps(self, weight: Tensor) -> int:
        """The number of steps since all the rows of the parameter `weight` were last up to date."""
        if not isinstance(weight, Tensor):
            raise TypeError(f"expected a parameter, but got {type(weight).__name__}")
        if not any(weight is parameter for parameter in self._parameters()):
            raise ValueError(
                f"this tensor of shape {tuple(weight.shape)} is not one of the optimizer's "
                "parameters. Pass the parameter itself, such as layer.weight."
            )
        return slots.get(id(weight), _EMPTY_SLOT).updater.pending_steps()

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            check_mode(self.defaults | param_group)
        self._tell("add_param_group")
        super().add_param_group(param_group)
        self._hold_parameters()

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(False)
        with subclasses_ignored():
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        return None

    def state_dict(self) -> dict[str, Any]:
        self._settle("state_dict()")
        with self.register_state_dict_post_hook(_checkpoint.note_layouts, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of the same optimizer in torch.optim."""
        groups = self.param_groups
        loaded: dict[str, Any] = {}

        def before(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            loaded.update(saved, state=self._checked_state(saved))
            self._tell("load_state_dict")
            self._settle("load_state_dict()")
            return loaded

        # These run after the user's pre-hooks, and before the user's post-hooks.
        with (
            _checkpoint.casting_to_parameters(),
            self.register_load_state_dict_pre_hook(before),
            self.register_load_state_dict_post_hook(
                lambda _: self._finish_loading(groups, loaded), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)

    def _checked_state(self, saved: dict[str, Any]) -> dict[Any, State]:
        states = _checkpoint.in_layout_of_parameters(self.param_groups, saved)
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=False):
            check_mode(options := group | dict.fromkeys(self._OWN_OPTIONS, False) | saved_group)
            settings = self._read_settings(options)
            for parameter, key in zip(group["params"], saved_group["params"], strict=False):
                self._check_complete(state := states.get(key, {}), settings.keys[:3])
                _checkpoint.check_moments(state, settings, parameter)
        return states

    def _finish_loading(self, groups_before: list[Group], saved: dict[str, Any]) -> None:
        for group, before in zip(self.param_groups, groups_before, strict=True):
            group.update(before | group)
        for parameter, key, _ in _checkpoint.with_keys(self.param_groups, saved):
            # The base class has rounded the moments to the parameter's type.
            for name, moment in saved["state"].get(key, {}).items():
                is_moment = name != "step" and isinstance(moment, Tensor)
                if is_moment and parameter.dtype in HALVES:
                    self.state[parameter][name] = moment.to(parameter.device, torch.float32)
        self._hold_parameters()
        self._tell("loaded")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for options in (self.defaults, *self.param_groups):
            for name in self._OWN_OPTIONS:  # torch.optim's and the first format's have none
                options.setdefault(name, False)
        self._hold_parameters()
