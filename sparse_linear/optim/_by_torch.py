"""For the dense gradients that go to torch.optim's functions."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sparse_linear._backends import ORDINARY_TYPES
from sparse_linear.optim._optimizer import Optimizer
from sparse_linear.optim._options import Group, check_mode, rate_of
from sparse_linear.optim._state import step_counter


class OptimizerLikeTorchs(Optimizer):
    """One that torch.optim has too, which checks its options and takes what our kernels do not."""

    _FUSED_DEVICES: ClassVar[tuple[str, ...]] = ("cpu", "cuda")

    def __init__(
        self,
        like: Callable[..., torch.optim.Optimizer],
        params: ParamsT,
        updates: str,
        **options: Any,
    ) -> None:
        check_mode(options | {"updates": updates})
        ours = {name: options.pop(name) for name in self._OWN_OPTIONS}
        defaults = like([torch.empty(0, device="cpu")], **options).defaults
        super().__init__(params, defaults | ours | {"updates": updates})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for options in (self.defaults, *self.param_groups):
            for name in self._OWN_OPTIONS:  # torch.optim's and the first format's have none
                options.setdefault(name, False)

    def _call_torch(self, group: Group, parameters: list[Tensor], fused: bool | None) -> None:
        raise NotImplementedError

    def _is_known_to_torch(self, group: Group) -> bool:
        return True

    def _step_by_torch(self, group: Group, parameters: list[Tensor]) -> None:
        by_fusion: dict[bool | None, list[Tensor]] = {}
        for parameter in parameters:
            self._before_dense_step(group, parameter)
            fused = self._fused(group, parameter)
            self._prepare_state(group, parameter, fused)
            by_fusion.setdefault(fused, []).append(parameter)
        for fused, alike in by_fusion.items():
            self._call_torch(group, alike, fused)

    def _fused(self, group: Group, parameter: Any) -> bool | None:
        if group["fused"] is not None or group["foreach"] is not None:
            return bool(group["fused"])
        can_fuse = (
            type(parameter) in ORDINARY_TYPES
            and parameter.is_floating_point()
            and parameter.is_contiguous()
            and parameter.grad.is_contiguous()
            and (parameter.is_cpu or parameter.device.type in self._FUSED_DEVICES)
        )
        return can_fuse or None

    def _prepare_state(self, group: Group, parameter: Tensor, fused: bool | None) -> None:
        state = self.state.get(parameter, {})
        for name in self._moment_names(group) if fused and parameter.is_contiguous() else ():
            if (moment := state.get(name)) is not None and not moment.is_contiguous():
                state[name] = moment.contiguous()  # fused kernels ignore strides
        if not self._COUNTS_STEPS:
            return
        state = self.state[parameter]
        step_counter(state, parameter.device if fused else torch.device("cpu"))
        for name in self._moment_names(group):
            if name is not None and name not in state:
                start = self._initial_moment(group)
                fill = complex(start, start) if parameter.is_complex() else start
                state[name] = torch.full_like(parameter, fill)


def options_of(group: Group, *names: str) -> dict[str, Any]:
    """PyTorch's fused kernels take a rate that is a tensor only of some types and devices."""
    return {name: group[name] for name in (*names, "maximize")} | {"lr": rate_of(group)}


def gradients_of(parameters: list[Tensor]) -> list[Any]:
    return [parameter.grad for parameter in parameters]


def states_of(optimizer: Optimizer, parameters: list[Tensor], name: str) -> list[Any]:
    return [optimizer.state.get(parameter, {}).get(name) for parameter in parameters]


def implementation(group: Group, parameters: list[Tensor], fused: bool | None) -> dict[str, Any]:
    has_complex = any(map(torch.is_complex, parameters))
    return {"fused": fused, "foreach": group["foreach"], "has_complex": has_complex}
