"""Keeps loaders and tools that expect nn.Linear's weight from misreading its transpose.

Each check ends with the version of its library that lets a module see the change. None does yet,
up to PyTorch 2.13, transformers 5.27 and accelerate 1.
"""

import sys
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.weight_norm import WeightNorm

from sparse_linear._core.private import not_compiled
from sparse_linear._interop.stack import calls_from
from sparse_linear._interop.transformers import was_loaded
from sparse_linear._layers.transposed import MARKER, WAY_OUT, TransposedWeight, unmarked


class CheckedTransposedWeight(TransposedWeight):
    # The weight and the marker when the keys were last listed, as accelerate does before a load.
    _before_load: tuple[Tensor | None, Tensor] | None = None

    def _check_pretrained(self, mismatches: dict[str, tuple[int, ...]]) -> None:
        if mismatches.get("weight") == (self.out_features, self.in_features):
            raise RuntimeError(
                f"the checkpoint's weight for {self} has nn.Linear's shape, and from_pretrained "
                f"cannot transpose it. Instead, {WAY_OUT}"
            )
        marker = self._buffers.get(MARKER)
        if marker is None or was_loaded(marker):
            return
        # A weight left on disk is meta and has no flag. One still to be tied is meta and has it.
        if any(p.dim() == 2 and was_loaded(p) != p.is_meta for p in self.parameters()):
            raise RuntimeError(unmarked(f"the checkpoint's weight for {self}", MARKER))
        nn.init.ones_(marker)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if "accelerate" in sys.modules and (marker := self._buffers.get(MARKER)) is not None:
            self._before_load = (self._parameters.get("weight"), marker)

    def _is_marker_stale(self, weight: Tensor, marker: Tensor) -> bool:
        is_stale = marker.is_meta
        if (before := self._before_load) is not None and not is_stale:
            # Offloading and FSDP put the weight in place for each call.
            is_managed = hasattr(self, "_hf_hook") or hasattr(self, "_is_fsdp_managed_module")
            is_stale = weight is not before[0] and marker is before[1] and not is_managed
            self._before_load = before if is_stale else None
        return is_stale and not self._is_weight_lent()

    @not_compiled
    def _is_weight_lent(self) -> bool:
        return any(calls_from("torch.nn.utils.stateless"))  # by functional_call

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name.endswith(("_g", "_orig")):  # the older weight_norm, and the first pruning
            self._refuse_dim_0()
        super().register_parameter(name, param)
        if name == "weight" and self._before_load is not None:
            self._before_load = None  # whoever assigns a weight vouches for it

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if name.endswith("_mask"):  # further pruning
            self._refuse_dim_0()
        super().register_buffer(name, tensor, persistent)

    def __delattr__(self, name: str) -> None:
        if name in self._parameters:  # a parametrization
            self._refuse_dim_0()
        super().__delattr__(name)

    def _refuse_dim_0(self) -> None:
        if _back_out_of_dim_0(self):
            raise ValueError(
                "dim=0 means each output for nn.Linear, but this layer's weight is (in_features, "
                "out_features). Pass dim=1 to act on each output, or dim=-2 for each feature."
            )


def _back_out_of_dim_0(module: nn.Module) -> bool:
    """Whether weight_norm or pruning is being applied to a matrix of the module with `dim=0`.

    If so, it undoes what they have begun. Neither shows its `dim` to the module in time.
    """
    for frame in calls_from("torch.nn.utils"):
        found = frame.f_locals
        if found.get("module") is not module:
            continue
        if isinstance(tool := found.get("parametrization"), parametrizations._WeightNorm):
            return tool.dim == 0 and found["original"].dim() == 2
        if isinstance(tool := found.get("fn"), WeightNorm):
            if is_refused := tool.dim == 0 and found["weight"].dim() == 2:
                module._parameters = {tool.name: found["weight"], **module._parameters}
            return is_refused
        if isinstance(tool := found.get("method"), prune.BasePruningMethod):
            *earlier, newest = tool if isinstance(tool, prune.PruningContainer) else [tool]
            if (is_refused := getattr(newest, "dim", None) == 0) and earlier:
                tool._pruning_methods = tuple(earlier)  # type: ignore[attr-defined]
                module.register_forward_pre_hook(tool)
            return is_refused
    return False
