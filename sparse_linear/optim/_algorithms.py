"""SGD, Adagrad, Adam and AdamW: their arguments, and each one's step as a Rule."""

import math
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from sparse_linear._backends import ORDINARY_TYPES
from sparse_linear._backends.arguments import Rule
from sparse_linear._compat import fused_adagrad, fused_adam, fused_adamw
from sparse_linear._native import cpu_module
from sparse_linear.optim._optimizer import Group, Names, Optimizer

Updates: TypeAlias = Literal["dense", "deferred", "lazy"]

_UPDATES_DOC = """
    It takes dense and row-sparse gradients together. `updates` says what happens to the rows that
    a sparse gradient leaves out:

    - `"dense"`: what torch.optim does with the dense gradient, in one pass over all rows.
    - `"deferred"`: the same, put off until each row is next used. Any other use of the weight or
      of its state brings all rows up to date first.
    - `"lazy"`: nothing, not even weight decay.
    """


class SGD(Optimizer):
    __doc__ = "`torch.optim.SGD` for sparse gradients.\n" + _UPDATES_DOC

    _COUNTS_STEPS = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        updates: Updates = "dense",
    ) -> None:
        super().__init__(torch.optim.SGD, **_arguments(locals()))

    def _moment_names(self, group: Group) -> Names:
        return "momentum_buffer" if group["momentum"] != 0 else None, None, None

    def _rule(self, group: Group, step: int) -> Rule:
        momentum = float(group["momentum"])
        is_damped = momentum != 0 and step > 1
        return Rule(
            _rate(group),
            _sign(group),
            decay=float(group["weight_decay"]),
            first_keep=momentum,
            first_gain=1 - float(group["dampening"]) if is_damped else 1.0,
            nesterov=bool(group["nesterov"]),
        )

    def _step_dense(self, group: Group, parameters: list[Tensor], fused: bool | None) -> None:
        buffers = _each(self, parameters, "momentum_buffer")
        if fused and len({buffer is None for buffer in buffers}) > 1:
            fused = False  # the fused kernel starts every buffer or none
        if any(parameter.is_cpu and parameter.element_size() == 2 for parameter in parameters):
            fused = False  # in PyTorch 2.13 it leaves most 16-bit elements unchanged
        options = _pick(group, "lr", "momentum", "dampening", "weight_decay", "nesterov")
        sgd(
            parameters,
            _gradients(parameters),
            buffers,
            fused=fused,
            foreach=group["foreach"],
            **options,
        )
        if group["momentum"] != 0:
            for parameter, buffer in zip(parameters, buffers, strict=True):
                self.state[parameter]["momentum_buffer"] = buffer


class Adagrad(Optimizer):
    __doc__ = "`torch.optim.Adagrad` for sparse gradients.\n" + _UPDATES_DOC

    _FUSED_DEVICES = ("cpu",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        updates: Updates = "dense",
    ) -> None:
        super().__init__(torch.optim.Adagrad, **_arguments(locals()))

    def _moment_names(self, group: Group) -> Names:
        return None, "sum", None

    def _initial_moment(self, group: Group) -> float:
        return float(group["initial_accumulator_value"])

    def _rule(self, group: Group, step: int) -> Rule:
        rate = _rate(group) / (1 + (step - 1) * group["lr_decay"])
        return Rule(rate, _sign(group), decay=float(group["weight_decay"]), eps=group["eps"])

    def _step_dense(self, group: Group, parameters: list[Tensor], fused: bool | None) -> None:
        sums, steps = (_each(self, parameters, name) for name in ("sum", "step"))
        tensors = (parameters, _gradients(parameters), sums, steps)
        options = _pick(group, "lr", "lr_decay", "weight_decay", "eps")
        if fused and _count_step_on_cpu(parameters, steps):
            return fused_adagrad(*tensors, **options)
        options |= _choice(group, parameters, fused)
        return adagrad(*tensors, **options)


class _Adam(Optimizer):
    def _moment_names(self, group: Group) -> Names:
        return "exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group["amsgrad"] else None

    def _rule(self, group: Group, step: int) -> Rule:
        lr, weight_decay = _rate(group), float(group["weight_decay"])
        beta1, beta2 = map(float, group["betas"])
        correction = math.sqrt(1 - beta2**step)
        decoupled = group["decoupled_weight_decay"]
        return Rule(
            lr * correction / (1 - beta1**step),
            _sign(group),
            decay=0.0 if decoupled else weight_decay,
            shrink=1 - lr * weight_decay if decoupled else 1.0,
            first_keep=beta1,
            first_gain=1 - beta1,
            second_keep=beta2,
            second_gain=1 - beta2,
            # SparseAdam adds eps before the bias correction, and Adam after it.
            eps=group["eps"] * (1 if group["updates"] == "lazy" else correction),
        )

    def _step_dense(self, group: Group, parameters: list[Tensor], fused: bool | None) -> None:
        first, second, step = (
            _each(self, parameters, n) for n in ("exp_avg", "exp_avg_sq", "step")
        )
        largest = _each(self, parameters, "max_exp_avg_sq") if group["amsgrad"] else []
        tensors = (parameters, _gradients(parameters), first, second, largest, step)
        options = _pick(group, "lr", "weight_decay", "eps", "amsgrad")
        options["beta1"], options["beta2"] = map(float, group["betas"])
        decoupled = group["decoupled_weight_decay"]
        if fused and _count_step_on_cpu(parameters, step):
            return (fused_adamw if decoupled else fused_adam)(*tensors, **options)
        options |= _choice(group, parameters, fused)
        return adam(*tensors, **options, decoupled_weight_decay=decoupled)


class Adam(_Adam):
    __doc__ = "`torch.optim.Adam` for sparse gradients.\n" + _UPDATES_DOC

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        updates: Updates = "dense",
    ) -> None:
        super().__init__(torch.optim.Adam, **_arguments(locals()))


class AdamW(_Adam):
    __doc__ = "`torch.optim.AdamW` for sparse gradients.\n" + _UPDATES_DOC

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        updates: Updates = "dense",
    ) -> None:
        super().__init__(torch.optim.AdamW, **_arguments(locals()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True  # even after loading Adam's state


def _arguments(local_names: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in local_names.items() if name not in ("self", "__class__")}


def _rate(group: Group) -> float:
    return max(float(group["lr"]), 0.0)  # the history of missed steps needs rates of one sign


def _sign(group: Group) -> float:
    return -1.0 if group["maximize"] else 1.0


def _pick(group: Group, *names: str) -> dict[str, Any]:
    return {name: group[name] for name in (*names, "maximize")}


def _gradients(parameters: list[Tensor]) -> list[Any]:
    return [parameter.grad for parameter in parameters]


def _each(optimizer: Optimizer, parameters: list[Tensor], name: str) -> list[Any]:
    return [optimizer.state.get(parameter, {}).get(name) for parameter in parameters]


def _choice(group: Group, parameters: list[Tensor], fused: bool | None) -> dict[str, Any]:
    has_complex = any(map(torch.is_complex, parameters))
    return {"fused": fused, "foreach": group["foreach"], "has_complex": has_complex}


def _count_step_on_cpu(parameters: list[Tensor], counters: list[Tensor]) -> bool:
    """Advances the counters if the parameters can go to one fused CPU call as they are."""
    dtype = parameters[0].dtype
    for parameter in parameters:
        if not (
            parameter.is_cpu and parameter.dtype == dtype and type(parameter) in ORDINARY_TYPES
        ):
            return False
    for counter in counters:
        cpu_module.increment(counter)
    return True
