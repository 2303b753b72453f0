"""For the optimizers that torch.optim has too. It checks their options, and takes some steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparse_linear.optim._optimizer import Optimizer
from sparse_linear.optim._options import Group, check_mode
from sparse_linear.optim._updaters import rate_of


def params_and_defaults(
    like: Callable[..., torch.optim.Optimizer], arguments: dict[str, Any]
) -> tuple[Any, Group]:
    """From the `locals()` of a constructor."""
    options = {name: value for name, value in arguments.items() if name != "__class__"}
    optimizer, params = options.pop("self"), options.pop("params")
    check_mode(options)
    ours = {name: options.pop(name) for name in (*optimizer._OWN_OPTIONS, "updates")}
    return params, like([torch.empty(0, device="cpu")], **options).defaults | ours


def tensors_of(optimizer: Optimizer, parameters: list[Tensor], *names: str | None) -> list[Any]:
    """The parameters, their gradients, and a list for each name in their state."""
    states = [optimizer.state.get(parameter, {}) for parameter in parameters]
    named = ([state.get(name) for state in states] if name else [] for name in names)
    return [parameters, [parameter.grad for parameter in parameters], *named]


def options_of(group: Group, fused: bool | None, *names: str) -> dict[str, Any]:
    """PyTorch's fused kernels take a rate that is a tensor only of some types and devices."""
    options = {name: group[name] for name in (*names, "maximize", "foreach")}
    return options | {"lr": rate_of(group), "fused": fused}
