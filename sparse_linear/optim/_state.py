"""The form in which the kernels take a parameter's state."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from sparse_linear._compat import is_dtensor
from sparse_linear._training import guard
from sparse_linear._training.shards import local_of, sharded_dim

State: TypeAlias = dict[str, Any]

HALVES = (torch.float16, torch.bfloat16)


def is_by_parts(parameter: Tensor) -> bool:
    """Whether it is a DTensor whose part on each rank takes a step of its own in our kernels."""
    return is_dtensor(parameter) and (
        sharded_dim(parameter) is not None or parameter.dtype in HALVES
    )


def memory_of(tensor: Tensor, parameter: Tensor) -> Tensor:
    """What the kernels work on, for a parameter or its moment: this rank's part, unguarded."""
    return guard.plain_of(local_of(tensor) if is_by_parts(parameter) else tensor)


def part_for(parameter: Any, gradient: Any) -> Tensor:
    """This rank's part of a sharded parameter's gradient."""
    if getattr(gradient, "placements", None) is None:
        raise TypeError("a sharded parameter has a gradient that is not a DTensor")
    if gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    return local_of(gradient)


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


def check_moment(
    name: str | None, moment: Tensor, shape: torch.Size, device: torch.device | None = None
) -> None:
    if moment.shape != shape or device not in (None, moment.device):
        raise ValueError(
            f"a parameter needs state of shape {tuple(shape)} on {device or 'any device'}, but its "
            f"{name} is {tuple(moment.shape)} on {moment.device}. Make the optimizer after moving "
            "the model, list the parameters in the same order, and keep `rowwise` as it was."
        )
