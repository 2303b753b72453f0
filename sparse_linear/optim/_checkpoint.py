"""Checks a saved state against the parameters that it is about to be loaded for."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from sparse_linear._layers.transposed import in_by_out_ids
from sparse_linear.optim._options import Group
from sparse_linear.optim._updaters import Settings, State, moment_shape

# A square weight's shape cannot show which way round its moments are. This entry of a state dict
# lists the square parameters that are `(in_features, out_features)`.
_LAYOUT_KEY = "in_by_out"


def casting_to_parameters() -> AbstractContextManager[object]:
    """PyTorch 2.16 may keep the saved types, and warns if it has not been told which to do."""
    return getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)(False)


def with_keys(groups: list[Group], saved: dict[str, Any]) -> Iterator[tuple[Tensor, Any, Group]]:
    """Each parameter, with its key and its group in the state dict. PyTorch checks the lengths."""
    for group, saved_group in zip(groups, saved["param_groups"], strict=False):
        for parameter, key in zip(group["params"], saved_group["params"], strict=False):
            yield parameter, key, saved_group


def check_moments(
    state: State, settings: Settings, parameter: Tensor, device: torch.device | None = None
) -> None:
    for name in filter(None, settings.keys[:3]):
        if (moment := state.get(name)) is None or nn.parameter.is_lazy(parameter):
            continue
        shape = moment_shape(settings, parameter)
        if moment.shape != shape or device not in (None, moment.device):
            raise ValueError(
                f"a parameter needs state of shape {tuple(shape)} on {device or 'any device'}, but "
                f"its {name} is {tuple(moment.shape)} on {moment.device}. Make the optimizer after "
                "moving the model, list the parameters in the same order, and keep `rowwise` as it "
                "was."
            )


def is_step_to_see_the_state(groups: list[Group]) -> bool:
    """torch.distributed.checkpoint steps on zeros at a rate of zero, which must not count."""
    gradients = (p.grad for group in groups for p in group["params"] if p.grad is not None)
    return all(map(_has_no_rate, groups)) and all(map(_is_dense_zeros, gradients))


def _has_no_rate(group: Group) -> bool:
    lr = group["lr"]
    return (not isinstance(lr, Tensor) or lr.is_cpu) and bool(lr == 0)  # a GPU would mean a wait


def _is_dense_zeros(gradient: Any) -> bool:
    if gradient.layout != torch.strided:
        return False
    size = torch.linalg.vector_norm(gradient, 1)
    return not (size.full_tensor() if hasattr(size, "full_tensor") else size)


def note_layouts(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    squares = {key: p for p, key, _ in with_keys(optimizer.param_groups, saved) if _is_square(p)}
    if squares:
        ours = in_by_out_ids()
        saved[_LAYOUT_KEY] = [key for key, parameter in squares.items() if id(parameter) in ours]


def in_layout_of_parameters(groups: list[Group], saved: dict[str, Any]) -> dict[Any, State]:
    """The saved state, with moments transposed wherever it is certain that they need it."""
    states, ours, listed = dict(saved["state"]), in_by_out_ids(), saved.get(_LAYOUT_KEY)
    for parameter, key, saved_group in with_keys(groups, saved):
        state, is_in_by_out = states.get(key, {}), id(parameter) in ours
        if _is_square(parameter) and any(getattr(value, "ndim", 0) for value in state.values()):
            # With no list, `updates` tells that the state has come from an optimizer of ours.
            is_sure = listed is not None or "updates" in saved_group or not is_in_by_out
            if not is_sure or (listed is not None and (key in listed) != is_in_by_out):
                raise ValueError(_square_advice(key, is_in_by_out, listed or []))
        elif is_in_by_out and state:
            states[key] = {name: _turned(value, parameter) for name, value in state.items()}
    return states


def _is_square(parameter: Tensor) -> bool:
    is_matrix = not nn.parameter.is_lazy(parameter) and parameter.dim() == 2
    return is_matrix and parameter.shape[0] == parameter.shape[1] > 1


def _turned(value: Any, weight: Tensor) -> Any:
    is_transposed = isinstance(value, Tensor) and value.shape == weight.shape[::-1] != weight.shape
    return value.T.contiguous() if is_transposed else value


def _square_advice(key: Any, is_in_by_out: bool, listed: list[Any]) -> str:
    if not is_in_by_out:
        return (
            f"the state of parameter {key!r} was saved for a square SparseLinear, whose weight is "
            "the transpose of nn.Linear's. If it is for an nn.Linear, transpose its moments. Then "
            f"remove {key!r} from state_dict[{_LAYOUT_KEY!r}]."
        )
    return (
        f"parameter {key!r} is the square weight of a SparseLinear, and its state may have been "
        "saved for an nn.Linear, which is transposed. If so, load it into that model's optimizer "
        "and call sl.convert(model, name, optimizer=optimizer). If it was saved for a "
        f"SparseLinear, set state_dict[{_LAYOUT_KEY!r}] = {[*listed, key]!r}."
    )
