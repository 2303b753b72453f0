"""The options that the optimizers share, and their checks."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from sparse_linear._core import streams

Group: TypeAlias = dict[str, Any]
Updates: TypeAlias = Literal["dense", "deferred", "lazy"]

UPDATES_DOC = """
    Args:
        updates: what happens to the rows that a sparse gradient leaves out.
            "dense" does what torch.optim does with the dense gradient, in one pass over all rows.
            "deferred" does the same, but puts it off until each row is next used. Any other use of
            the weight or of its state brings all rows up to date first.
            "lazy" does nothing to them, not even weight decay.
        capturable: whether a CUDA graph can replay the step. It cannot be deferred then."""


_UPDATES = ("dense", "deferred", "lazy")

# A schedule that ends at zero may be left a little below it.
_ROUNDING = 1e-9
_SCHEDULED = ("lr", "weight_decay", "momentum", "lr_decay")
_LEAST = dict.fromkeys(_SCHEDULED, -_ROUNDING) | dict.fromkeys(("eps", "beta", "l1", "l2"), 0.0)


def params_and_defaults(
    like: Callable[..., torch.optim.Optimizer], arguments: dict[str, Any]
) -> tuple[Any, Group]:
    """From the `locals()` of a constructor. Its twin in torch.optim checks their shared options."""
    options = {name: value for name, value in arguments.items() if name != "__class__"}
    optimizer, params = options.pop("self"), options.pop("params")
    check_mode(options)
    ours = {name: options.pop(name) for name in (*optimizer._OWN_OPTIONS, "updates")}
    return params, like([torch.empty(0, device="cpu")], **options).defaults | ours


def check_mode(group: Group) -> None:
    if group["updates"] not in _UPDATES:
        raise ValueError(f"updates must be one of {_UPDATES}, but is {group['updates']!r}")
    if group.get("differentiable"):
        raise ValueError(
            "differentiable=True is not supported. Use torch.optim, with sparse_grad=False."
        )
    if group.get("capturable") and group["updates"] == "deferred":
        raise ValueError(
            "capturable=True is not supported with updates='deferred', whose record of missed "
            "steps is kept by the host. updates='dense' gives the same result."
        )


def can_change_unseen(group: Group) -> bool:
    options = [value for name, value in group.items() if name not in ("params", "param_names")]
    parts = [part for value in options for part in (value if type(value) is tuple else [value])]
    return not all(isinstance(part, float | int | str | None) for part in parts)


def check_numbers(group: Group) -> None:
    """A scheduler or the user may have changed any of them."""
    for name, least in _LEAST.items():
        is_for_a_graph = group.get("capturable") and isinstance(group.get(name), Tensor)
        if is_for_a_graph and streams.is_on_gpu(group[name]):  # reading it would wait
            continue
        if name in group and not least <= group[name] < math.inf:
            raise ValueError(f"{name} must be finite and not negative, but is {group[name]}")
    if "betas" in group:
        first, second = group["betas"]
        if not (-_ROUNDING <= first < 1 and -_ROUNDING <= second < 1):
            raise ValueError(f"betas must be in [0, 1), but are {group['betas']}")
