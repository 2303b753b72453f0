"""The form in which the kernels take a parameter's state."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from sparse_linear._training import guard
from sparse_linear._training.shards import local_of, sharded_dim

State: TypeAlias = dict[str, Any]

HALVES = (torch.float16, torch.bfloat16)


def memory_of(tensor: Tensor, parameter: Tensor) -> Tensor:
    """What the kernels work on, for a parameter or its moment: this rank's part, unguarded."""
    return guard.plain_of(tensor if sharded_dim(parameter) is None else local_of(tensor))


def part_for(parameter: Any, gradient: Any) -> Tensor:
    """This rank's part of a sharded parameter's gradient."""
    if getattr(gradient, "placements", None) is None:
        raise TypeError("a sharded parameter has a gradient that is not a DTensor")
    if gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    return local_of(gradient)


def is_same(narrow: Tensor, wide: Tensor) -> bool:
    """Every rank that has a part gives the same answer."""
    return torch.equal(narrow.to(wide.dtype), wide)


def moment_type(weight: Tensor) -> torch.dtype:
    return torch.float32 if weight.dtype in HALVES else weight.dtype


def suits_kernels(moment: Tensor, weight: Tensor) -> bool:
    like = guard.plain_of(moment)
    return like.dtype == moment_type(weight) and like.is_contiguous()


def is_counter(counter: object, device: torch.device) -> bool:
    return isinstance(counter, Tensor) and (counter.device, counter.dtype) == (
        device,
        torch.float32,
    )


def step_counter(state: State, device: torch.device) -> Tensor:
    """A tensor as in torch.optim, on the device that will read it."""
    if not is_counter(state.get("step"), device):
        taken = float(state.get("step", 0))  # a fill does not wait for a GPU, as a copy would
        state["step"] = torch.full((), taken, dtype=torch.float32, device=device)
    counter: Tensor = state["step"]
    return counter


def check_moment(name: str | None, moment: Tensor, shape: torch.Size, parameter: Tensor) -> None:
    if moment.shape != shape or moment.device != parameter.device:
        raise ValueError(
            f"a parameter is {tuple(parameter.shape)} on {parameter.device}, but its {name} is "
            f"{tuple(moment.shape)} on {moment.device}. Make the optimizer after moving the model, "
            "transpose any state that was saved with nn.Linear, and keep `rowwise` as it was."
        )
