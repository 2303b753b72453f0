"""Keeps checkpoints and tools that expect nn.Linear's weight from misreading its transpose."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from typing_extensions import Self

from sparse_linear._compat import back_out_of_dim_0, calls_from, not_compiled
from sparse_linear._pretrained import Initializable, was_loaded
from sparse_linear._training.layouts import in_by_out_ids, in_by_out_layers

# A square weight's shape cannot show which way round it is, so this buffer's presence does.
MARKER = "weight_is_in_by_out"

# The weight's keys, plain and after pruning, weight_norm or a parametrization.
_SAVED_AS = (
    *("weight", "weight_orig", "weight_v"),
    *("parametrizations.weight.original", "parametrizations.weight.original1"),
)

_WAY_OUT = "load it into an nn.Linear and call SparseLinear.from_linear on that."


class TransposedWeight(Initializable):
    """A base for a module whose weight is `(in_features, out_features)`.

    If that is square, it registers `MARKER`, and its forward calls `_check_marker`.
    """

    in_features: int
    out_features: int

    # The weight and the marker as accelerate found them. It replaces them without telling us.
    _before_load: tuple[Tensor | None, Tensor] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        in_by_out_layers.add(layer := super().__new__(cls))  # copies and pickles skip `__init__`
        return layer

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        errors, shape = rest[-1], (self.out_features, self.in_features)
        for key in (prefix + name for name in _SAVED_AS):
            if isinstance(weight := state_dict.get(key), Tensor) and weight.shape == shape:
                if self.in_features == self.out_features and prefix + MARKER not in state_dict:
                    errors.append(_unmarked(key, prefix + MARKER))
                    return
                if self.in_features != self.out_features and key == prefix + "weight":
                    state_dict[key] = weight.T.contiguous()  # PyTorch gives us a copy of the dict
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _check_pretrained(self, mismatches: dict[str, tuple[int, ...]]) -> None:
        if mismatches.get("weight") == (self.out_features, self.in_features):
            raise RuntimeError(
                f"the checkpoint's weight for {self} has nn.Linear's shape, and from_pretrained "
                f"cannot transpose it. Instead, {_WAY_OUT}"
            )
        marker = self._buffers.get(MARKER)
        if marker is None or was_loaded(marker):
            return
        # A weight left on disk is meta and has no flag. One still to be tied is meta and has it.
        if any(p.dim() == 2 and was_loaded(p) != p.is_meta for p in self.parameters()):
            raise RuntimeError(_unmarked(f"the checkpoint's weight for {self}", MARKER))
        nn.init.ones_(marker)

    def _check_marker(self) -> None:
        """Refuses a square weight that a loader has put in place without its marker."""
        weight, marker = self._parameters.get("weight"), self._buffers.get(MARKER)
        if weight is None or marker is None or weight.is_meta:
            return
        before = self._before_load
        if marker.is_meta or (before and weight is not before[0] and marker is before[1]):
            self._refuse_unless_lent()
        elif before:
            self._before_load = None

    @not_compiled
    def _refuse_unless_lent(self) -> None:
        if not any(calls_from("torch.nn.utils.stateless")):  # functional_call lends a weight
            raise RuntimeError(_unmarked(f"the weight loaded into {self}", MARKER))

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        if (marker := self._buffers.get(MARKER)) is not None:
            calls = (frame.f_code.co_name for frame in calls_from("accelerate"))
            if "load_checkpoint_in_model" in calls:  # it starts by listing our keys
                self._before_load = (self._parameters.get("weight"), marker)
            else:
                self._check_marker()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._check_marker()
        super()._apply(fn, recurse)
        return self

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name.endswith(("_g", "_orig")):  # the older weight_norm, and the first pruning
            self._refuse_dim_0()
        super().register_parameter(name, param)
        marker = self._buffers.get(MARKER)
        if name == "weight" and param is not None and marker is not None:
            self._before_load = None  # whoever assigns a weight vouches for it
            if marker.is_meta:
                self._buffers[MARKER] = self.get_parameter(name).new_ones(1)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if name.endswith("_mask"):  # further pruning
            self._refuse_dim_0()
        super().register_buffer(name, tensor, persistent)

    def __delattr__(self, name: str) -> None:
        if name in self._parameters:  # a parametrization
            self._refuse_dim_0()
        super().__delattr__(name)

    def _refuse_dim_0(self) -> None:
        if back_out_of_dim_0(self):
            raise ValueError(
                "dim=0 means each output for nn.Linear, but this layer's weight is (in_features, "
                "out_features). Pass dim=1 to act on each output, or dim=-2 for each feature."
            )


def check_muon(optimizer: torch.optim.Optimizer | None, weight: Tensor, in_features: int) -> None:
    """Refuses a Muon whose step for this weight would change if that were transposed."""
    for group in optimizer.param_groups if isinstance(optimizer, torch.optim.Muon) else ():
        is_one_way = group["adjust_lr_fn"] != "match_rms_adamw" and len(set(weight.shape)) > 1
        if is_one_way and any(held is weight for held in group["params"]):
            raise ValueError(
                "Muon takes the size of its step from nn.Linear's layout, and a SparseLinear's "
                "weight is transposed. Give that weight a group with "
                "adjust_lr_fn='match_rms_adamw', which suits both. For the steps that nn.Linear "
                f"would take, multiply that group's lr by {5 / in_features**0.5:.6g}, which is "
                "5 / sqrt(in_features), and divide its weight_decay by the same."
            )


def _before_any_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    if isinstance(optimizer, torch.optim.Muon):
        _check_every_layer(optimizer)


@not_compiled
def _check_every_layer(optimizer: torch.optim.Optimizer) -> None:
    ours = in_by_out_ids()
    for group in optimizer.param_groups:
        for weight in (parameter for parameter in group["params"] if id(parameter) in ours):
            check_muon(optimizer, weight, len(weight))


register_optimizer_step_pre_hook(_before_any_step)


def _unmarked(weight: str, marker: str) -> str:
    return (
        f"{weight} is square and has no {marker} beside it, so it may be nn.Linear's, which is "
        f"transposed. If it is, {_WAY_OUT}"
    )
