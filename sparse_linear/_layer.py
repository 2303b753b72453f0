"""SparseLinear, and its exchange of weights with nn.Linear."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from typing_extensions import Self

from sparse_linear._backends.arguments import WEIGHT_TYPES
from sparse_linear._backends.devices import on_huge_pages
from sparse_linear._batch.conversion import Input
from sparse_linear._batch.validation import TRACING_ADVICE, check_extent
from sparse_linear._compat import DataParallelWithSparse, running_data_parallel
from sparse_linear._ops.addmm import addmm
from sparse_linear._training import guard, views
from sparse_linear._transposed import MARKER, TransposedWeight

torch.fx.wrap("addmm")  # torch.fx.symbolic_trace then records the call, whatever its input


class SparseLinear(TransposedWeight):
    """`nn.Linear` for sparse input: `y = x @ weight + bias`.

    It takes a SciPy sparse matrix, a PyTorch tensor of any layout, or a SparseBatch, of shape
    `(..., in_features)`, and returns a dense tensor of shape `(..., out_features)`.

    The weight is `(in_features, out_features)`, the transpose of `nn.Linear`'s, so that each
    feature's weights are adjacent. Pass `layer.weight.T` to `nn.init.kaiming_*`.
    `load_state_dict` transposes a weight that `nn.Linear` saved.

    Args:
        sparse_grad: give the weight a COO gradient that has only the rows which the batch touched.
    """

    __constants__ = ("in_features", "out_features", "sparse_grad")

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        sparse_grad: bool = False,
    ) -> None:
        super().__init__()
        self.in_features = _as_size("in_features", in_features)
        self.out_features = _as_size("out_features", out_features)
        self.sparse_grad = sparse_grad
        check_extent(self.in_features, "features")
        if dtype is not None and dtype not in WEIGHT_TYPES:
            raise TypeError(f"dtype must be float32, float64, float16 or bfloat16, but is {dtype}")

        weight = torch.empty((self.in_features, self.out_features), device=device, dtype=dtype)
        if weight.is_cpu and type(weight) is Tensor:
            on_huge_pages(weight)
        self.weight = nn.Parameter(weight)
        self.register_parameter(
            "bias", nn.Parameter(weight.new_empty(self.out_features)) if bias else None
        )
        if self.in_features == self.out_features:
            self.register_buffer(MARKER, self.weight.new_empty(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws from `nn.Linear`'s distribution: uniform within `1 / sqrt(in_features)`."""
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)
        if self.in_features == self.out_features:
            nn.init.ones_(self.get_buffer(MARKER))

    def forward(self, input: Input) -> Tensor:
        if self._buffers:
            self._check_marker()
        if self.sparse_grad and (wrapper := running_data_parallel()) is not None:
            self._check_wrapper(wrapper)
        return addmm(self.bias, input, self.weight, sparse_grad=self.sparse_grad)

    def _check_wrapper(self, wrapper: nn.parallel.DistributedDataParallel) -> None:
        is_trained = torch.is_grad_enabled() and self.weight.requires_grad
        if is_trained and not isinstance(wrapper, DataParallelWithSparse):
            raise TypeError(
                "PyTorch's DistributedDataParallel cannot exchange this layer's sparse gradient. "
                "Use sl.distributed.DistributedDataParallel, or sparse_grad=False."
            )

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(f"torch.jit.script cannot compile a SparseLinear. {TRACING_ADVICE}")

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}" + (", sparse_grad=True" if self.sparse_grad else "")
        )

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, sparse_grad: bool = False) -> SparseLinear:
        """A layer that computes what `linear` does, from a copy of its parameters."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"expected an nn.Linear, but got {type(linear).__name__}")
        weight = linear.weight
        layer = cls._without_weights(*weight.T.shape, has_bias=linear.bias is not None, like=weight)
        layer.sparse_grad = sparse_grad
        _copy_transposed(linear, layer)
        return layer

    @classmethod
    def from_embedding(
        cls, table: Tensor | nn.Embedding | nn.EmbeddingBag, *, sparse_grad: bool = False
    ) -> SparseLinear:
        """A layer with no bias and a copy of the table, for `sl.one_hot` or `sl.multi_hot` input.

        It sums each bag, whatever the table's mode. Give the table's `padding_idx` to those
        functions as `ignore_index`.
        """
        is_module = isinstance(table, nn.Embedding | nn.EmbeddingBag)
        weight = getattr(table, "weight", None) if is_module else table
        if not isinstance(weight, Tensor):
            raise TypeError(f"expected a tensor or an embedding, but got {type(table).__name__}")
        if weight.dim() != 2:
            raise ValueError(f"a table must be (ids, width), but has shape {tuple(weight.shape)}")
        if getattr(table, "max_norm", None) is not None:
            raise ValueError("max_norm is not supported. Rescale the rows, and set it to None.")
        padding = getattr(table, "padding_idx", None)
        if padding is not None and not weight.is_meta and weight[padding].any():
            warnings.warn(
                f"the table's padding row, {padding}, is not zero, but an ignored id gives zeros",
                stacklevel=2,
            )
        layer = cls._without_weights(*weight.shape, has_bias=False, like=weight)
        layer.sparse_grad = sparse_grad
        layer.weight = _copy_of(weight, weight.requires_grad or not is_module)
        return layer

    @classmethod
    def _without_weights(cls, *sizes: int, has_bias: bool, like: Tensor) -> SparseLinear:
        in_features, out_features = sizes
        return cls(in_features, out_features, has_bias, "meta", like.dtype)

    def to_linear(self) -> nn.Linear:
        """An `nn.Linear` that computes what this layer does, from a copy of its parameters."""
        self._check_marker()
        linear = nn.Linear(self.in_features, self.out_features, self.bias is not None, "meta")
        _copy_transposed(self, linear)
        return linear

    def _weights_with_sparse_gradients(self) -> list[Tensor]:
        """For `sl.distributed`, which asks any module that has this method."""
        return [self.weight] if self.sparse_grad else []

    def train(self, mode: bool = True) -> Self:
        if not mode:  # inference is fastest on a weight with nothing pending
            for parameter in self.parameters():
                guard.interrupt(parameter, "eval()")
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for parameter in self.parameters():  # PyTorch may swap them, which a guard would prevent
            guard.interrupt(parameter, "to()")
        return super()._apply(fn, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for parameter in self.parameters():
            guard.interrupt(parameter, "state_dict()")
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.sparse_grad and type(weight := destination.get(prefix + "weight")) is Tensor:
            views.allow(weight)


def _as_size(name: str, size: int) -> int:
    try:
        size = operator.index(size)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {size!r}") from None
    if size < 0:
        raise ValueError(f"{name} must not be negative, but is {size}")
    return size


def _copy_of(tensor: Tensor, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format), requires_grad)


def _copy_transposed(source: nn.Linear | SparseLinear, target: nn.Linear | SparseLinear) -> None:
    target.weight = _copy_of(source.weight.T, source.weight.requires_grad)
    if source.bias is not None:
        target.bias = _copy_of(source.bias, source.bias.requires_grad)
    target.train(source.training)
