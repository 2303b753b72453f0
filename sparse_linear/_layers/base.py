"""What the layers share: parameters with row-sparse gradients and deferred updates."""

import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from typing_extensions import Self

from sparse_linear._core.kernels import on_huge_pages
from sparse_linear._core.private import running_data_parallel, subclasses_ignored
from sparse_linear._core.slots import settle, state_dict_entries
from sparse_linear._core.validation import TRACING_ADVICE
from sparse_linear._ops.checks import check_dtype


class RowSparseModule(nn.Module):
    _ROW_SPARSE: ClassVar[tuple[str, ...]]  # the parameters of which a batch touches only some rows

    weight: Tensor
    _last_call: Any = None  # `sl.distributed.shard` sets it, and it then does the work

    def _initialize_rows(self, rows: Tensor, generator: torch.Generator | None = None) -> None:
        raise NotImplementedError

    def _set_features(self, count: int) -> None:
        """Notes how many rows those parameters are to have."""
        raise NotImplementedError

    def _row_sparse_parameters(self) -> list[Tensor]:
        """For `sl.distributed`, which asks any module that has this method or the next."""
        found = (self._parameters.get(name) for name in self._ROW_SPARSE)
        return [p for p in found if p is not None and self._last_call is None]

    def _sharded_weights(self) -> list[Tensor]:
        return [] if self._last_call is None else [self.weight]

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile a {type(self).__name__}. {TRACING_ADVICE}"
        )

    def train(self, mode: bool = True) -> Self:
        if not mode:  # inference is fastest on a weight with nothing pending
            for parameter in self.parameters():
                settle(parameter, "eval()")
        return super().train(mode)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """nn.Module's search for the parameters takes as long as a small batch's product."""
        is_ours = type(self).__module__ == "sparse_linear"  # a subclass may have other parameters
        if self._modules or "_is_replica" in vars(self) or not (set_to_none and is_ours):
            return super().zero_grad(set_to_none)
        with subclasses_ignored():
            for parameter in self._parameters.values():
                if parameter is not None:
                    parameter.grad = None
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for parameter in self.parameters():  # PyTorch may swap them, which a guard would prevent
            settle(parameter, "to()")
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for parameter in self.parameters():
            settle(parameter, "state_dict()")
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._ROW_SPARSE:
            saved: Any = destination.get(prefix + name)
            if type(saved) is Tensor or hasattr(saved, "device_mesh"):
                state_dict_entries[id(saved)] = saved


class Layer(RowSparseModule):
    __constants__ = ("in_features", "out_features", "sparse_grad")

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, in_features: int, out_features: int, sparse_grad: bool) -> None:
        super().__init__()
        self.in_features = as_size("in_features", in_features)
        self.out_features = as_size("out_features", out_features)
        self.sparse_grad = sparse_grad

    def _make_parameters(
        self,
        shape: tuple[int, int],
        bias: bool,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
    ) -> None:
        check_dtype("dtype", dtype)
        weight = on_huge_pages(torch.empty(shape, device=device, dtype=dtype))
        self.weight = nn.Parameter(weight)
        self.register_parameter(
            "bias", nn.Parameter(weight.new_empty(self.out_features)) if bias else None
        )

    def _initialize_rows(self, rows: Tensor, generator: torch.Generator | None = None) -> None:
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
        nn.init.uniform_(rows, -bound, bound, generator)

    def _weights_with_sparse_gradients(self) -> list[Tensor]:
        return self._row_sparse_parameters() if self.sparse_grad else []

    def _current_parameters(self, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, for a method other than `forward`."""
        if "weight" in vars(self) or "bias" in vars(self):  # a hook computes it, as in pruning
            for key, hook in self._forward_pre_hooks.items():  # until hooks can be listed in public
                hook(self, inputs, *([{}] if key in self._forward_pre_hooks_with_kwargs else []))
        return self.weight, self.bias

    def _check_wrapper(self) -> None:
        """Before a call that may give a sparse gradient."""
        if not self.sparse_grad or (wrapper := running_data_parallel()) is None:
            return
        weights = self._weights_with_sparse_gradients()
        is_trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        if is_trained and not hasattr(wrapper, "sparse_parameters"):
            raise TypeError(
                "PyTorch's DistributedDataParallel cannot exchange this layer's sparse gradient. "
                "Use sl.distributed.DistributedDataParallel, or sparse_grad=False."
            )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}" + (", sparse_grad=True" if self.sparse_grad else "")
        )


def as_size(name: str, size: int) -> int:
    try:
        size = operator.index(size)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {size!r}") from None
    if size < 0:
        raise ValueError(f"{name} must not be negative, but is {size}")
    return size
