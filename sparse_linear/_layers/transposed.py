"""Keeps checkpoints and tools that expect nn.Linear's weight from misreading its transpose."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from sparse_linear._core.private import not_compiled
from sparse_linear._layers.base import Layer
from sparse_linear._layers.hooks import before_any_step

# A square weight's shape cannot show which way round it is, so this buffer's presence does.
MARKER = "weight_is_in_by_out"

# The weight's keys, plain and after pruning, weight_norm or a parametrization.
_SAVED_AS = (
    *("weight", "weight_orig", "weight_v"),
    *("parametrizations.weight.original", "parametrizations.weight.original1"),
)

WAY_OUT = "load it into an nn.Linear and call SparseLinear.from_linear on that."

# A parameter does not know its module, and a module's parameter may be replaced at any time.
_layers: "weakref.WeakSet[TransposedWeight]" = weakref.WeakSet()


class TransposedWeight(Layer):
    """A base for a module whose weight is `(in_features, out_features)`.

    If that is square, it registers `MARKER`, and its forward calls `_check_marker`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        _layers.add(layer := super().__new__(cls))  # copies and pickles skip `__init__`
        return layer

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        errors, shape = rest[-1], (self.out_features, self.in_features)
        for key in (prefix + name for name in _SAVED_AS):
            if isinstance(weight := state_dict.get(key), Tensor) and weight.shape == shape:
                if self.in_features == self.out_features and prefix + MARKER not in state_dict:
                    errors.append(unmarked(key, prefix + MARKER))
                    return
                if self.in_features != self.out_features and key == prefix + "weight":
                    state_dict[key] = weight.T.contiguous()  # PyTorch gives us a copy of the dict
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _check_marker(self) -> None:
        """Refuses a square weight that a loader has put in place without its marker."""
        weight, marker = self._parameters.get("weight"), self._buffers.get(MARKER)
        if weight is None or marker is None or weight.is_meta:
            return
        if self._is_marker_stale(weight, marker):
            raise RuntimeError(unmarked(f"the weight loaded into {self}", MARKER))

    def _is_marker_stale(self, weight: Tensor, marker: Tensor) -> bool:
        return marker.is_meta

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        self._check_marker()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._check_marker()
        return super()._apply(fn, recurse)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        marker = self._buffers.get(MARKER)
        if name == "weight" and param is not None and marker is not None and marker.is_meta:
            self._buffers[MARKER] = self.get_parameter(name).new_ones(1)


def in_by_out_ids() -> set[int]:
    built = [layer for layer in list(_layers) if "out_features" in vars(layer)]
    return {
        id(parameter)
        for layer in built
        for parameter in layer.parameters()
        if parameter.shape == (layer.in_features, layer.out_features)
    }


def check_muon(optimizer: torch.optim.Optimizer | None, ids: set[int], features_dim: int) -> None:
    """Refuses a Muon whose step for one of these weights would change if that were transposed."""
    for group in optimizer.param_groups if isinstance(optimizer, torch.optim.Muon) else ():
        for weight in (parameter for parameter in group["params"] if id(parameter) in ids):
            if group["adjust_lr_fn"] != "match_rms_adamw" and len(set(weight.shape)) > 1:
                raise ValueError(
                    "Muon takes the size of its step from nn.Linear's layout, and a SparseLinear's "
                    "weight is transposed. Give that weight a group with "
                    "adjust_lr_fn='match_rms_adamw', which suits both. For the steps that "
                    "nn.Linear would take, multiply that group's lr by "
                    f"{5 / weight.shape[features_dim] ** 0.5:.6g}, which is 5 / sqrt(in_features), "
                    "and divide its weight_decay by the same."
                )


def _check_if_muon(optimizer: torch.optim.Optimizer) -> None:
    if isinstance(optimizer, torch.optim.Muon):
        _check_every_layer(optimizer)


@not_compiled
def _check_every_layer(optimizer: torch.optim.Optimizer) -> None:
    check_muon(optimizer, in_by_out_ids(), features_dim=0)


before_any_step.append(_check_if_muon)


def unmarked(weight: str, marker: str) -> str:
    return (
        f"{weight} is square and has no {marker} beside it, so it may be nn.Linear's, which is "
        f"transposed. If it is, {WAY_OUT}"
    )
