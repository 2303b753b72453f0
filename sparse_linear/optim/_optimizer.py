"""What the optimizers share: routing each parameter, its state, and checkpoints."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy as has_no_shape_yet
from torch.optim.optimizer import ParamsT

from sparse_linear import _streams
from sparse_linear._backends import ORDINARY_TYPES
from sparse_linear._backends.arguments import (
    Clock,
    DenseGradient,
    Gradient,
    RowSparse,
    Rule,
    Schedule,
    WeightAndMoments,
)
from sparse_linear._backends.devices import on_huge_pages
from sparse_linear._batch.validation import refuse_tracing
from sparse_linear._compat import (
    coo_indices,
    coo_values,
    is_step_for_a_checkpoint,
    quiet_unless_observed,
)
from sparse_linear._native import cpu_module
from sparse_linear._training import guard, views
from sparse_linear._training.row_gradient import dense_rows, rows_of
from sparse_linear._training.shards import local_of, spread_like
from sparse_linear._training.state import WeightState, state_of, track
from sparse_linear._training.update import update_now
from sparse_linear.optim import _capture, _checkpoint
from sparse_linear.optim._capture import CapturableGroup
from sparse_linear.optim._interrupts import run_whole
from sparse_linear.optim._options import Group, check_mode, check_numbers
from sparse_linear.optim._state import (
    HALVES,
    State,
    check_moment,
    is_by_parts,
    is_counter,
    memory_of,
    moment_type,
    part_for,
    step_counter,
    suits_kernels,
)

Names: TypeAlias = tuple[str | None, str | None, str | None]

_CPU = torch.device("cpu")


class _Update(NamedTuple):
    """Checked work for the kernels."""

    tensors: WeightAndMoments
    gradient: Gradient
    is_sparse: bool
    is_ready: bool = False  # or else the state has yet to be made or converted
    lr: Tensor | None = None  # on the GPU, if the step is capturable
    counter: Tensor | None = None  # of the steps taken, if it is ready


_Work: TypeAlias = tuple[Group, list[_Update], list[Tensor]]  # ours, and torch.optim's


class Optimizer(torch.optim.Optimizer):
    """Checks every parameter's work, and then hands it to the kernels as a Rule."""

    _COUNTS_STEPS: ClassVar[bool] = True
    _OWN_OPTIONS: ClassVar[tuple[str, ...]] = ()  # torch.optim has none of these, which is False

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        self._weight_states: dict[Tensor, WeightState] = {}
        super().__init__(params, defaults)

    def _moment_names(self, group: Group) -> Names:
        """The keys, in a parameter's state, of the moments of `WeightAndMoments`."""
        raise NotImplementedError

    def _rule(self, group: Group, parameter: Tensor, step: int, is_lazy: bool) -> Rule:
        """Step number `step`, counted from 1."""
        raise NotImplementedError

    def _schedule(self, group: Group, is_lazy: bool) -> Schedule:
        return Schedule()

    def _initial_moment(self, group: Group) -> float:
        return 0.0

    def _is_rowwise(self, group: Group, parameter: Tensor) -> bool:
        return False

    def _check_options(self, group: Group) -> None:
        check_mode(group)
        check_numbers(group)

    def _counts_steps(self, parameter: Tensor) -> bool:
        """A 16-bit parameter's rounding is drawn from the step's number."""
        return self._COUNTS_STEPS or parameter.dtype in HALVES

    def _is_known_to_torch(self, group: Group) -> bool:
        return False

    def _step_by_torch(self, group: Group, parameters: list[Tensor]) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Brings every deferred row up to date now, rather than when it is next used."""
        self._interrupt("flush()")

    def pending_steps(self, weight: Tensor) -> int:
        """The number of steps since all the rows of the parameter `weight` were last up to date."""
        if not isinstance(weight, Tensor):
            raise TypeError(f"expected a parameter, but got {type(weight).__name__}")
        if not any(weight is parameter for parameter in self._parameters()):
            raise ValueError(
                f"this tensor of shape {tuple(weight.shape)} is not one of the optimizer's "
                "parameters. Pass the parameter itself, such as layer.weight."
            )
        state = state_of(local_of(weight))
        return 0 if state is None or id(weight) not in guard.posts else state.pending_steps

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])

    def _interrupt(self, cause: str) -> None:
        for parameter in self._parameters():
            guard.interrupt(parameter, cause)

    def _weight_state(self, parameter: Tensor) -> WeightState:
        part = local_of(parameter)
        if (state := self._weight_states.get(parameter)) is None or state is not state_of(part):
            state = self._weight_states[parameter] = track(part)
        return state

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            check_mode(self.defaults | param_group)
        _capture.warn_if_captured(self.param_groups, "add_param_group()")
        super().add_param_group(param_group)
        _capture.adopt(self.param_groups)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            _capture.warn_if_replays_lose_a_gradient(self._parameters())
        super().zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step. If it raises because of an option or a gradient, nothing has changed."""
        refuse_tracing("a step of sl.optim")
        if not self.state and is_step_for_a_checkpoint():
            return self._make_state_to_load_into()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        _capture.adopt(self.param_groups)
        if _streams.is_capturing():
            _capture.begin(self.param_groups, self._is_prepared)
        work = [self._checked_work(group) for group in self.param_groups]
        if all(not torchs and all(u.is_ready for u in ours) for _, ours, torchs in work):
            self._apply(work)  # one native call a parameter, which autograd does not see
        else:
            run_whole(lambda: self._apply_without_grad(work))
        for weight, state in self._weight_states.items():  # last, as a warning may be raised
            state.warn_if_off(weight)
        return loss

    step = quiet_unless_observed(step)

    def _apply(self, work: list[_Work]) -> None:
        for group, ours, torchs in work:
            changed = [update.tensors.weight for update in ours] + torchs
            torch.autograd.graph.increment_version(changed)  # no fused kernel does
            for update in ours:
                self._update(group, update)
            if torchs:
                self._step_by_torch(group, torchs)

    def _apply_without_grad(self, work: list[_Work]) -> None:
        with torch.no_grad():
            self._apply(work)

    def _make_state_to_load_into(self) -> None:
        """A step on dense zeros would count."""
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                parameter.grad = None  # as large as the weight
                if parameter.is_complex():
                    self._prepare_state(group, parameter, None)
                else:
                    self._prepared(group, parameter, None)

    def _prepare_state(self, group: Group, parameter: Tensor, fused: bool | None) -> None:
        raise TypeError(f"a parameter must be real floats, but is {parameter.dtype}")

    def _checked_work(self, group: Group) -> _Work:
        clocked = group if isinstance(group, CapturableGroup) and group.is_in_use() else None
        self._check_options(group if clocked is None else clocked.on_host())
        names, ours, torchs = self._moment_names(group), [], []
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            if update := self._ready_update(group, names, parameter, gradient):
                ours.append(update)
                continue
            gradient = gradient.detach() if gradient.requires_grad else gradient
            self._check_state(group, parameter, gradient)
            lr = None if clocked is None else clocked.lr_for(guard.plain_of(parameter))
            # PyTorch would keep a 16-bit parameter's moments in 16 bits, and round to the nearest.
            is_half = parameter.dtype in HALVES
            is_ours = is_half or lr is not None or not self._is_known_to_torch(group)
            if is_by_parts(parameter):
                gradient = part_for(parameter, gradient)
                is_ours = is_ours or parameter.dtype in (torch.float32, torch.float64)
            if (is_sparse := gradient.layout != torch.strided) or is_ours:
                rows = rows_of(gradient) if is_sparse else dense_rows(gradient)
                ours.append(_Update(WeightAndMoments(parameter), rows, is_sparse, lr=lr))
            else:
                torchs.append(parameter)
        return group, ours, torchs

    def _ready_update(
        self, group: Group, names: Names, parameter: Tensor, gradient: Tensor
    ) -> _Update | None:
        """The usual case, where the CPU kernels take everything as it is. They check that."""
        like, state = guard.plain_of(parameter), self.state.get(parameter, {})
        if not (type(like) in ORDINARY_TYPES and type(gradient) is Tensor) or _streams.is_on_gpu(
            gradient
        ):
            return None
        counts_steps = self._counts_steps(like)
        for name in (*names, "step") if counts_steps else names:
            if name is not None and state.get(name) is None:
                return None
        rows: RowSparse | DenseGradient
        if is_sparse := gradient.is_sparse:
            if like.dim() != 2:
                return None
            rows = RowSparse(coo_indices(gradient), coo_values(gradient))
        elif group.get("fused") is None and group.get("foreach") is None:
            rows = DenseGradient(None, gradient)
        else:
            return None
        is_rowwise = self._is_rowwise(group, like)
        tensors, shape = WeightAndMoments(parameter, *map(state.get, names)), like.shape
        # The kernels see no negation bit, and all dimensions but the last as one.
        if gradient.shape != shape or rows.values.is_neg() or like.is_neg():
            return None
        if len(shape) > 2 and any(t is not None and t.shape != shape for t in tensors):
            return None
        counter = state["step"] if counts_steps else None
        try:
            cpu_module.check_update(tensors, rows.row_ids, rows.values, is_rowwise, counter)
        except (BufferError, RuntimeError, TypeError, ValueError):
            return None
        return _Update(tensors, rows, is_sparse, is_ready=True, counter=counter)

    def _check_state(self, group: Group, parameter: Tensor, gradient: Tensor) -> None:
        like, state = memory_of(parameter, parameter), self.state.get(parameter, {})
        # The third moment can start late, since it is a running maximum.
        self._check_complete(state, self._moment_names(group)[:2])
        for name in self._moment_names(group):
            if (moment := state.get(name)) is not None:
                moment = memory_of(moment, parameter)
                check_moment(name, moment, self._moment_shape(group, like), like.device)
        if gradient.shape != parameter.shape or gradient.dtype != like.dtype:
            raise ValueError(
                f"a {like.dtype} parameter of shape {tuple(parameter.shape)} has a "
                f"{gradient.dtype} gradient of shape {tuple(gradient.shape)}"
            )

    def _check_complete(self, state: State, names: Iterable[str | None]) -> None:
        """Part of a state, with zeros for the rest, would make huge steps."""
        present = [name for name, value in state.items() if value is not None]
        missing = [name for name in (*names, "step") if name is not None and name not in present]
        if present and missing and float(state.get("step", 1)) != 0:
            raise ValueError(
                f"a parameter's state has {present}, but {type(self).__name__} also needs "
                f"{missing}. Give it all of that state, or none of it to start afresh."
            )

    def _update(self, group: Group, update: _Update) -> None:
        tensors, gradient, is_sparse, is_ready, lr, counter = update
        parameter, mode, has_started = tensors.weight, group["updates"], True
        if not is_ready:
            tensors, counter, has_started = self._prepared(group, parameter, lr)
        is_lazy, wrappers = is_sparse and mode == "lazy", []
        if not is_ready and is_by_parts(parameter):
            wrappers = [tensor for tensor in tensors if tensor is not None]
            tensors = WeightAndMoments(*(t if t is None else local_of(t) for t in tensors))  # type: ignore[arg-type]
        if lr is not None and isinstance(group, CapturableGroup):
            options = group.on_host()
            rule = self._rule(options, parameter, has_started + 1, is_lazy)
            clock = Clock(lr, counter, self._schedule(options, is_lazy))
            update_now(tensors, gradient, rule, clock, is_lazy)
            return

        # Read only now, as a parameter may be listed twice.
        taken = counter.item() if counter is not None and self._COUNTS_STEPS else has_started
        rule = self._rule(group, parameter, int(taken) + 1, is_lazy)
        if not is_sparse:
            self._before_dense_step(group, parameter)
        if mode == "deferred" and not isinstance(gradient, DenseGradient):
            self._weight_state(parameter).step(tensors, gradient, rule, counter, wrappers)
        else:
            update_now(tensors, gradient, rule, counter, is_lazy)

    def _before_dense_step(self, group: Group, parameter: Tensor) -> None:
        if group["updates"] == "deferred" and parameter.dim() == 2:
            self._weight_state(parameter).before_dense_step(local_of(parameter))
        elif id(parameter) in guard.posts:
            guard.interrupt(parameter, "a step that is not deferred")

    def _prepared(
        self, group: Group, parameter: Tensor, lr: Tensor | None
    ) -> tuple[WeightAndMoments, Tensor | None, bool]:
        """The state as the kernels take it, its counter, and whether it had a first moment."""
        state, names = self.state[parameter], self._moment_names(group)
        device = _CPU if lr is None else lr.device
        counter = step_counter(state, device) if self._counts_steps(parameter) else None
        has_started = state.get(names[0]) is not None
        like = memory_of(parameter, parameter)
        moments = [
            None if name is None else self._moment(group, state, name, parameter) for name in names
        ]
        if _streams.is_on_gpu(like) and type(like) in ORDINARY_TYPES:
            kept = [memory_of(moment, parameter) for moment in moments if moment is not None]
            _streams.record_use(*kept, lr, None if lr is None else counter)
        return WeightAndMoments(parameter, *moments), counter, has_started

    def _is_prepared(self, group: Group, parameter: Tensor) -> bool:
        """Whether a capturable step would take the state as it is."""
        state, like = self.state.get(parameter, {}), guard.plain_of(parameter)
        moments = [state.get(name) for name in self._moment_names(group) if name is not None]
        has_counter = not self._counts_steps(like) or is_counter(state.get("step"), like.device)
        return has_counter and all(m is not None and suits_kernels(m, like) for m in moments)

    def _moment_shape(self, group: Group, parameter: Tensor) -> torch.Size:
        return parameter.shape[:1] if self._is_rowwise(group, parameter) else parameter.shape

    def _moment(self, group: Group, state: State, name: str, parameter: Tensor) -> Tensor:
        weight = memory_of(parameter, parameter)
        dtype = moment_type(weight)
        moment: Tensor | None = state.get(name)
        if moment is None:
            moment = weight.new_empty(self._moment_shape(group, weight), dtype=dtype)
            if moment.is_cpu and type(moment) is Tensor and moment.dim() > 0:
                on_huge_pages(moment)
            moment.fill_(self._initial_moment(group))
            moment = state[name] = (
                spread_like(parameter, moment) if is_by_parts(parameter) else moment
            )
        elif not suits_kernels(moment, weight):
            moment = state[name] = moment.to(dtype).contiguous()
        return moment

    def state_dict(self) -> dict[str, Any]:
        self._interrupt("state_dict()")
        with self.register_state_dict_post_hook(Optimizer._note_layouts, prepend=True):
            return super().state_dict()

    def _note_layouts(self: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        _checkpoint.note_layouts(self.param_groups, saved)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of the same optimizer in torch.optim."""
        groups = self.param_groups
        loaded: dict[str, Any] = {}

        def before(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            loaded.update(saved, state=self._checked_state(saved))
            _capture.warn_if_captured(groups, "load_state_dict()")
            self._interrupt("load_state_dict()")
            return loaded

        # These run after the user's pre-hooks, and before the user's post-hooks.
        with (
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
            names = self._moment_names(options)
            for parameter, key in zip(group["params"], saved_group["params"], strict=False):
                self._check_complete(state := states.get(key, {}), names)
                for name in filter(None, names):
                    if (moment := state.get(name)) is not None and not has_no_shape_yet(parameter):
                        check_moment(name, moment, self._moment_shape(options, parameter))
        return states

    def _finish_loading(self, groups_before: list[Group], saved: dict[str, Any]) -> None:
        for group, before in zip(self.param_groups, groups_before, strict=True):
            group.update(before | group)
        _capture.adopt(self.param_groups)
        for parameter, key, _ in _checkpoint.with_keys(self.param_groups, saved):
            # The base class has rounded the moments to the parameter's type.
            for name, moment in saved["state"].get(key, {}).items():
                is_moment = name != "step" and isinstance(moment, Tensor)
                if is_moment and parameter.dtype in HALVES:
                    self.state[parameter][name] = moment.to(parameter.device, torch.float32)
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
        _capture.adopt(self.param_groups)
