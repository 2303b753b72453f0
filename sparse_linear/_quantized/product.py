"""Making an int8 weight, and the product with one."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.conversion import Input, as_batch
from sparse_linear._core.arguments import QuantizedWeight
from sparse_linear._core.coordinates import every_entry
from sparse_linear._core.kernels import kernels_for, traced_kernels
from sparse_linear._core.private import Function, is_exporting, is_jit_tracing, is_under_func
from sparse_linear._core.validation import check_real, refuse_tracing
from sparse_linear._ops.autograd import needs_graph
from sparse_linear._ops.checks import autocast_type, check_input

_CHUNK = 1 << 18  # elements, so that quantizing needs no second copy of the weight


@torch.no_grad()
def quantize(weight: Tensor, out: QuantizedWeight) -> None:
    """The 256 codes of a row are evenly spaced from its least weight to its greatest."""
    out.packed.zero_()
    if weight.numel() == 0 or weight.is_meta:
        return
    all_codes, all_scales = out.parts()
    step = max(_CHUNK // weight.shape[1], 1)
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        part = weight[rows].float()
        least, greatest = part.amin(1, keepdim=True), part.amax(1, keepdim=True)
        span = greatest - least
        if not span.isfinite().all():
            row = start + int((~span.isfinite()).nonzero()[0, 0])
            raise ValueError(
                f"row {row} of the weight has a NaN, an infinity or a range too wide for float32, "
                "so it cannot be quantized. Training may have diverged."
            )
        scale = span / 255
        codes = ((part - least) / scale.masked_fill(scale == 0, 1)).round_().clamp_(0, 255)
        all_codes[rows] = codes.sub_(128)
        all_scales[rows] = torch.cat([scale, least + 128 * scale], 1)


def quantized_product(
    x: Input, parts: tuple[Tensor, int, Any], bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`x @ weight + bias`, summed in float32. `parts` are those of a QuantizedWeight."""
    weight = QuantizedWeight(*parts)
    packed = weight.packed if weight.copies is None else weight.copies[0]
    if (traced := traced_kernels()) is not None:
        refuse_tracing("a QuantizedSparseLinear", is_jit_tracing)
    if traced is not None and isinstance(x, Tensor) and x.layout == torch.strided:
        check_real(x)
        check_input(x.shape, x, packed)
        batch = trusted_batch(*every_entry(x), x.shape)  # a transform cannot count the zeros
    else:
        batch = as_batch(x)
        if not packed.is_cpu and not isinstance(x, SparseBatch | Tensor):
            batch = batch.to(packed.device, torch.float32)
        check_input(batch.shape, batch.values, packed)
    if batch.values.dtype is not torch.float32:
        batch = batch.to(torch.float32)

    needs_gradient = needs_graph(batch.values, bias)
    if traced is not None:
        if needs_gradient and (is_under_func() or is_compiling()) and not is_exporting():
            refuse_gradient()
        out = traced.quantized_forward(batch, weight, bias)
    else:
        out = kernels_for(packed, batch.values, bias).quantized_forward(batch, weight, bias)
        if needs_gradient:
            out = _WithoutGradient.apply(out.detach(), batch.values, bias)
    if dtype != torch.float64 and (not out.is_cpu or torch.is_autocast_enabled("cpu")):
        dtype = autocast_type(out) or dtype
    return out if dtype is torch.float32 else out.to(dtype)


def refuse_gradient() -> NoReturn:
    raise RuntimeError(
        "a QuantizedSparseLinear is for inference, and has no gradient. Train the SparseLinear and "
        "quantize it afterwards. To run it on values that need a gradient, use torch.no_grad()."
    )


class _WithoutGradient(Function):
    """Running is allowed, but a backward pass must not quietly stop here."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *sources: Tensor | None) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> NoReturn:
        refuse_gradient()
