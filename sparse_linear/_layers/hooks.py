"""Our hook on every optimizer, and which hooks a module has.

The private names end when PyTorch can list hooks in public.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim.optimizer import register_optimizer_step_pre_hook

# Nothing leads from a parameter to other packages' optimizers, so each of their steps calls these.
before_any_step: list[Callable[[torch.optim.Optimizer], None]] = []


def _call_each(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    for check in before_any_step:
        check(optimizer)


register_optimizer_step_pre_hook(_call_each)


def has_hooks(module: Any) -> bool:
    """Whether any hook is registered on this module itself, or on its weight."""
    tables = [table for name, table in vars(module).items() if name.endswith("_hooks")]
    return any([*tables, module.weight._backward_hooks, module.weight._post_accumulate_grad_hooks])


def has_training_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook could change this module's weight or its gradients."""
    tables: list[Any] = [module._forward_pre_hooks, module._backward_pre_hooks]
    for parameter in module.parameters():
        tables += [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]
    return any([*tables, module._backward_hooks])


def has_output_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook could change this module's output, other than by computing a parameter."""
    known = (prune.BasePruningMethod, SpectralNorm, WeightNorm)
    before = module._forward_pre_hooks.values()
    return bool(module._forward_hooks) or not all(isinstance(hook, known) for hook in before)
