"""QuantizedSparseLinear: a trained layer in a quarter of the memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from typing_extensions import Self

from sparse_linear._batch.conversion import Input
from sparse_linear._core.arguments import QuantizedWeight
from sparse_linear._core.kernels import on_huge_pages
from sparse_linear._core.validation import TRACING_ADVICE, check_extent
from sparse_linear._layers.base import as_size
from sparse_linear._layers.linear import SparseLinear
from sparse_linear._ops.checks import check_dtype
from sparse_linear._quantized.product import quantize, quantized_product, refuse_gradient

torch.fx.wrap("quantized_product")

_TYPES = {"packed": torch.int8, "bias": torch.float32}


class QuantizedSparseLinear(nn.Module):
    """A SparseLinear with 8 bits for each weight, for inference only. It takes the same inputs.

    Make one with `from_float`. The constructor makes an empty one, into which to load a state dict.
    Each row of `packed` holds an int8 code for each output, padding to a multiple of four bytes,
    and a float32 scale and offset. A weight is `scale * code + offset`, and sums are in float32.

    Args:
        in_features: the number of columns of the input.
        out_features: the number of outputs.
        bias: whether the layer has a bias.
        device: where the buffers are made. Use "meta" before a load with `assign=True`.
        dtype: that of the output. The buffers keep their types, whatever the model is cast to.

    Example:
        >>> small = sl.QuantizedSparseLinear.from_float(sl.SparseLinear(1000, 16))
        >>> small(sl.one_hot([3, 7], 1000)).shape
        torch.Size([2, 16])
    """

    packed: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = rows = as_size("in_features", in_features)
        self.out_features = width = as_size("out_features", out_features)
        check_extent(rows, "features")
        check_dtype("dtype", dtype)
        self.dtype = dtype or torch.get_default_dtype()
        shape = (rows, QuantizedWeight.row_bytes(width))
        packed = on_huge_pages(torch.empty(shape, dtype=torch.int8, device=device))
        # These bytes make every scale NaN, which shows if nothing is loaded.
        self.register_buffer("packed", packed.fill_(-1))
        # Four widths share a shape of `packed`, so this one's shape tells checkpoints apart.
        self.register_buffer("outputs", packed.new_zeros(width))
        self.register_buffer(
            "bias", packed.new_full((width,), torch.nan, dtype=torch.float32) if bias else None
        )

    @classmethod
    def from_float(cls, layer: SparseLinear) -> Self:
        """A quantized copy of `layer`, which is a SparseLinear.

        No weight moves by more than 1/510 of the range of its row, beyond float32's own rounding.
        """
        if not isinstance(layer, SparseLinear):
            raise TypeError(
                f"expected a SparseLinear, but got {type(layer).__name__}. "
                "SparseLinear.from_linear and from_embedding make one."
            )
        layer._check_whole()
        weight, bias = layer._current_parameters()
        rows, width = weight.shape
        quantized = cls(rows, width, bias is not None, weight.device, weight.dtype)
        quantize(weight, QuantizedWeight(quantized.packed, width))
        if bias is not None:
            quantized.bias = bias.detach().to(torch.float32, copy=True)
        return quantized.train(layer.training)

    def forward(self, input: Input) -> Tensor:
        """Maps `input`, sparse or dense, from `(..., in_features)` to `(..., out_features)`."""
        buffers: dict[str, Any] = self._buffers  # quicker than attributes
        copies = (buffers["codes"], buffers["scales"]) if "codes" in buffers else None
        weight = (buffers["packed"], self.out_features, copies)
        return quantized_product(input, weight, buffers["bias"], self.dtype)

    @contextmanager
    def _being_exported(self) -> Iterator[None]:
        """For `sl.export`. ONNX cannot read bytes as floats, so it gets the parts of `packed`."""
        packed = self.packed
        aligned = packed.clone() if packed.storage_offset() % 4 else packed
        parts = QuantizedWeight(aligned, self.out_features).parts()
        codes, scales = (part.clone(memory_format=torch.contiguous_format) for part in parts)
        self._buffers.update(packed=None, codes=codes, scales=scales)
        try:
            yield
        finally:
            del self._buffers["codes"], self._buffers["scales"]
            self.packed = packed

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            refuse_gradient()
        return self

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(f"torch.jit.script cannot compile this layer. {TRACING_ADVICE}")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cast changes only the output's type, since the kernels take float32."""

        def without_cast(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        dtype = fn(self.packed.new_empty(0, dtype=self.dtype)).dtype
        check_dtype("dtype", dtype)
        self.dtype = dtype
        return super()._apply(without_cast, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        errors = rest[-1]
        if prefix + "weight" in state_dict:
            errors.append(
                f"{prefix}weight is not quantized. Load it into a SparseLinear, and then call "
                "QuantizedSparseLinear.from_float."
            )
            return
        for name, dtype in _TYPES.items():
            if isinstance(saved := state_dict.get(prefix + name), Tensor) and saved.dtype != dtype:
                errors.append(f"{prefix}{name} must be {dtype}, but was saved as {saved.dtype}")
                return
        super()._load_from_state_dict(state_dict, prefix, *rest)
