"""SparseLinear, and its exchange of weights with nn.Linear."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from sparse_linear._batch.conversion import Input
from sparse_linear._core.private import running_data_parallel
from sparse_linear._core.validation import check_extent
from sparse_linear._layers.hooks import has_output_hooks, has_training_hooks
from sparse_linear._layers.transposed import MARKER, TransposedWeight
from sparse_linear._ops.addmm import addmm

torch.fx.wrap("addmm")  # torch.fx.symbolic_trace then records the call, whatever its input

_STOCK_GETATTR = nn.Module.__getattr__  # torch.fx replaces it while it traces


class Registered:
    """Finds a parameter as nn.Module does, but without first raising and catching an error.

    It ends with Python 3.12, which raises none. An instance's own attribute still comes first.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: nn.Module | None, owner: Any) -> Any:
        if module is None:
            return self
        if owner.__getattr__ is _STOCK_GETATTR and self._name in (found := module._parameters):
            return found[self._name]
        return module.__getattr__(self._name)


class SparseLinear(TransposedWeight):
    """`nn.Linear` for sparse input: `y = x @ weight + bias`.

    It takes a SciPy sparse matrix, a PyTorch tensor of any layout, or a SparseBatch, of shape
    `(..., in_features)`, and returns a dense tensor of shape `(..., out_features)`.

    The weight is `(in_features, out_features)`, the transpose of `nn.Linear`'s, so that each
    feature's weights are adjacent. Pass `layer.weight.T` to `nn.init.kaiming_*`.
    `load_state_dict` transposes a weight that `nn.Linear` saved.

    Args:
        in_features: the number of columns of the input.
        out_features: the number of outputs.
        bias: whether to learn a bias.
        device: where the parameters are made.
        dtype: their type, which is float32, float64, float16 or bfloat16.
        sparse_grad: give the weight a COO gradient, for another package's optimizer that wants
            one. Those of `sl.optim` are faster without it.

    Example:
        >>> layer = sl.SparseLinear(1000, 16)
        >>> layer(sl.multi_hot([[3, 7], [42]], 1000)).shape
        torch.Size([2, 16])
    """

    _ROW_SPARSE = ("weight",)

    if not TYPE_CHECKING:
        weight, bias = Registered("weight"), Registered("bias")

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
        super().__init__(in_features, out_features, sparse_grad)
        check_extent(self.in_features, "features")
        self._make_parameters((self.in_features, self.out_features), bias, device, dtype)
        self._set_features(self.in_features)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws from `nn.Linear`'s distribution: uniform within `1 / sqrt(in_features)`."""
        if self._last_call is None:
            self._initialize_rows(self.weight)
        else:
            self._last_call.initialize(self.weight, self._initialize_rows)
        if self.bias is not None:
            self._initialize_rows(self.bias)
        if self.in_features == self.out_features:
            nn.init.ones_(self.get_buffer(MARKER))

    def forward(self, input: Input) -> Tensor:
        """Maps `input`, sparse or dense, from `(..., in_features)` to `(..., out_features)`."""
        if self._buffers:
            self._check_marker()
        if self._last_call is not None:
            return self._last_call.make_next(self, input)  # type: ignore[no-any-return]
        if (sparse_grad := self.sparse_grad) and running_data_parallel() is not None:
            self._check_wrapper()
        return addmm(self.bias, input, self.weight, sparse_grad=sparse_grad)

    def _set_features(self, count: int) -> None:
        self.in_features = count
        self._buffers.pop(MARKER, None)
        if count == self.out_features:
            self.register_buffer(MARKER, self.weight.new_ones(1))

    def _check_whole(self) -> None:
        """Before the weight is copied."""
        self._check_marker()
        if self._last_call is not None:
            raise TypeError(
                "this layer is sharded. Load its checkpoint into one that is not, and use that."
            )
        if _has_another_forward(self, SparseLinear) or has_output_hooks(self):
            raise ValueError(
                f"this {type(self).__name__} has hooks or a forward of its own, which a copy "
                "would lose. For its numbers alone, load its state dict into a new SparseLinear, "
                "and use that."
            )

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, sparse_grad: bool = False) -> SparseLinear:
        """A layer that computes what `linear` does, from a copy of its parameters.

        Args:
            linear: an `nn.Linear` with no hooks, parametrization or forward of its own.
            sparse_grad: as for the constructor.
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"expected an nn.Linear, but got {type(linear).__name__}")
        if lost := _what_a_copy_loses(linear, nn.Linear):
            raise ValueError(
                f"a SparseLinear cannot keep this {type(linear).__name__}'s {lost}. Remove that "
                "first, or copy the weight and the bias into a plain nn.Linear and pass that."
            )
        return cls._from_plain_linear(linear, sparse_grad)

    @classmethod
    def _from_plain_linear(cls, linear: nn.Linear, sparse_grad: bool) -> SparseLinear:
        weight, bias = linear.weight, linear.bias
        layer = cls(weight.shape[1], weight.shape[0], bias is not None, "meta", weight.dtype)
        layer.sparse_grad = sparse_grad
        _copy_transposed(weight, bias, layer.train(linear.training))
        return layer

    @classmethod
    def from_embedding(
        cls, table: Tensor | nn.Embedding | nn.EmbeddingBag, *, sparse_grad: bool = False
    ) -> SparseLinear:
        """A layer with no bias and a copy of the table, for `sl.one_hot` or `sl.multi_hot` input.

        It sums each bag and trains every row, so it refuses a module that does anything else, such
        as one with `mode="mean"` or a `padding_idx`. Pass `table.weight` for the numbers alone.

        Args:
            table: an `nn.Embedding`, an `nn.EmbeddingBag`, or a tensor with a row for each id.
            sparse_grad: as for the constructor.
        """
        is_module = isinstance(table, nn.Embedding | nn.EmbeddingBag)
        weight = getattr(table, "weight", None) if is_module else table
        if not isinstance(weight, Tensor):
            raise TypeError(f"expected a tensor or an embedding, but got {type(table).__name__}")
        if weight.dim() != 2:
            raise ValueError(f"a table must be (ids, width), but has shape {tuple(weight.shape)}")
        if isinstance(table, nn.Module):
            _check_table(table)
        layer = cls(weight.shape[0], weight.shape[1], False, "meta", weight.dtype)
        layer.sparse_grad = sparse_grad
        layer.weight = _copy_of(weight, weight.requires_grad or not is_module)
        return layer

    def to_linear(self) -> nn.Linear:
        """An `nn.Linear` that computes what this layer does, from a copy of its parameters."""
        self._check_whole()
        linear = nn.Linear(self.in_features, self.out_features, self.bias is not None, "meta")
        with torch.inference_mode(False):  # with gradients on, a computed weight shows if it trains
            weight, bias = self._current_parameters()
        _copy_transposed(weight, bias, linear)
        return linear.train(self.training)


def _has_another_forward(module: nn.Module, kind: type[nn.Module]) -> bool:
    return getattr(module.forward, "__func__", None) is not kind.forward


def _what_a_copy_loses(module: nn.Module, kind: type[nn.Module]) -> str | None:
    if _has_another_forward(module, kind):
        return "own forward"
    if is_parametrized(module):
        return "parametrization"
    return "hooks or pruning" if has_output_hooks(module) or has_training_hooks(module) else None


def _check_table(table: nn.Module) -> None:
    kind = nn.EmbeddingBag if isinstance(table, nn.EmbeddingBag) else nn.Embedding
    kept = {"mode": "sum", "padding_idx": None, "max_norm": None, "scale_grad_by_freq": False}
    options = {name: getattr(table, name, value) for name, value in kept.items()}
    lost = [f"{name}={value!r}" for name, value in options.items() if value != kept[name]]
    if other := _what_a_copy_loses(table, kind):
        lost.append(other)
    if not lost:
        return
    advice = "Pass table.weight for a trainable copy of the numbers alone, which sums each bag."
    if options["mode"] == "mean":
        advice += " For the mean, call that layer on sl.normalize(x, p=1)."
    if (padding := options["padding_idx"]) is not None:
        advice += f" To skip the padding, give sl.one_hot or sl.multi_hot ignore_index={padding}."
    raise ValueError(
        f"a SparseLinear cannot keep this {type(table).__name__}'s {' or '.join(lost)}. {advice}"
    )


def _copy_of(tensor: Tensor, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format), requires_grad)


def _copy_transposed(weight: Tensor, bias: Tensor | None, target: nn.Linear | SparseLinear) -> None:
    target.weight = _copy_of(weight.T, weight.requires_grad)
    if bias is not None:
        target.bias = _copy_of(bias, bias.requires_grad)
