"""Initializes a module that Hugging Face's `from_pretrained` does not find in its checkpoint.

It builds the model on the meta device, assigns the checkpoint's tensors, gives the rest empty
memory, and initializes only the classes that it knows. The one thing that it asks of every module
is whether it `_is_hf_initialized`, so we do our part when asked. This ends with the version
of transformers that calls `reset_parameters`, which 5.27 does not.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from sparse_linear._interop.stack import calls_from
from sparse_linear._layers.base import RowSparseModule


def was_loaded(tensor: Tensor) -> bool:
    return getattr(tensor, "_is_hf_initialized", False)


class _InitializeWhenAsked:
    """Answers no, so that the model's own `_init_weights` still has the last word.

    transformers then sets an attribute of the same name, which hides this one.
    """

    def __get__(self, module: "Initializable | None", owner: type) -> bool:
        if module is not None:
            calls = {frame.f_code.co_name: frame for frame in calls_from("transformers")}
            if "_initialize_missing_keys" in calls:
                module._check_pretrained(_mismatches(module, calls.get("_finalize_model_loading")))
                module._reset_what_was_not_loaded()
            elif "_initialize_weights" in calls and module._was_emptied:
                module._reset_what_was_not_loaded()
        return False


def _mismatches(module: nn.Module, load: FrameType | None) -> dict[str, tuple[int, ...]]:
    variables = load.f_locals if load else {}
    shapes = {}
    for key, shape, _ in getattr(variables.get("loading_info"), "mismatched_keys", ()):
        path, _, name = key.rpartition(".")
        if variables["model"].get_submodule(path) is module:
            shapes[name] = tuple(shape)
    return shapes


class Initializable(RowSparseModule):
    """A base for any module with `reset_parameters`, which transformers will then call."""

    _is_hf_initialized = _InitializeWhenAsked()
    _was_emptied = False  # by `to_empty`, and not filled since

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def _check_pretrained(self, mismatches: dict[str, tuple[int, ...]]) -> None:
        """May refuse the load. `mismatches` has the saved shapes of tensors that did not fit."""

    def _reset_what_was_not_loaded(self) -> None:
        self._was_emptied = False
        own = dict(self.named_parameters(recurse=False))
        loaded = {name: parameter for name, parameter in own.items() if was_loaded(parameter)}
        if len(loaded) == len(own):
            return
        try:
            for name, parameter in loaded.items():  # stand-ins take the writes
                self._parameters[name] = nn.Parameter(torch.empty_like(parameter, device="meta"))
            self.reset_parameters()
        finally:
            self._parameters.update(loaded)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta = all(parameter.is_meta for parameter in self.parameters())
        super()._apply(fn, recurse)
        if was_meta and not any(parameter.is_meta for parameter in self.parameters()):
            self._was_emptied = True
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if any(prefix + name in state_dict for name in self._parameters):
            self._was_emptied = False
        super()._load_from_state_dict(state_dict, prefix, *rest)
