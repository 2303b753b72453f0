"""Keeps checkpoints and tools that expect nn.Linear's weight from misreading its transpose."""

import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor, nn
from typing_extensions import Self

from sparse_linear._compat import calls_from, not_compiled, weight_norm_dim
from sparse_linear._pretrained import Initializable, was_loaded

# A square weight's shape cannot show which way round it is, so this buffer's presence does.
MARKER = "weight_is_in_by_out"

_WAY_OUT = "load it into an nn.Linear and call SparseLinear.from_linear on that."


class TransposedWeight(Initializable):
    """A base for a module whose weight is `(in_features, out_features)`.

    If that is square, it registers `MARKER`, and its forward calls `_check_marker`.
    """

    in_features: int
    out_features: int

    # The weight and the marker as accelerate found them. It replaces them without telling us.
    _before_load: tuple[Tensor | None, Tensor] | None = None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        key, errors = prefix + "weight", rest[-1]
        weight = state_dict.get(key)
        if isinstance(weight, Tensor) and weight.shape == (self.out_features, self.in_features):
            if self.in_features != self.out_features:
                state_dict[key] = weight.T.contiguous()  # PyTorch gives us a copy of the dict
            elif prefix + MARKER not in state_dict:
                errors.append(_unmarked(key, prefix + MARKER))
                return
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
        super().register_parameter(name, param)
        if param is None:
            return
        if name == "weight" and (marker := self._buffers.get(MARKER)) is not None:
            self._before_load = None  # whoever assigns a weight vouches for it
            if marker.is_meta:
                self._buffers[MARKER] = self.get_parameter(name).new_ones(1)
        elif name == "weight_g" and param.shape == (self.in_features, 1):
            self._warn_of_weight_norm()

    def _register_load_state_dict_pre_hook(self, hook: Any, with_module: bool = False) -> Any:
        if weight_norm_dim(self, hook) in (0, -2):
            self._warn_of_weight_norm()
        return super()._register_load_state_dict_pre_hook(hook, with_module)  # type: ignore[no-untyped-call]

    def _warn_of_weight_norm(self) -> None:
        if (self.in_features, self.out_features) != (1, 1):
            warnings.warn(
                "weight_norm with dim=0, its default, normalizes each input feature of this layer, "
                "whose weight is (in_features, out_features). Pass dim=1 to normalize each output, "
                "as the default does for nn.Linear.",
                stacklevel=_level_of_user(),
            )


def _unmarked(weight: str, marker: str) -> str:
    return (
        f"{weight} is square and has no {marker} beside it, so it may be nn.Linear's, which is "
        f"transposed. If it is, {_WAY_OUT}"
    )


def _level_of_user() -> int:
    libraries = ("sparse_linear.", "torch.", "typing_extensions.", "warnings.", "_py_warnings.")
    level = 1
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and f"{frame.f_globals.get('__name__')}.".startswith(libraries):
        level, frame = level + 1, frame.f_back
    return level
