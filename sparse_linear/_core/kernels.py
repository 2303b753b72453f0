"""The kernels object of each device: it allocates results, and calls native code."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

from sparse_linear._core import private
from sparse_linear._core.arguments import ORDINARY_TYPES, Batch, QuantizedWeight, RowSparse
from sparse_linear._core.native import HAS_KERNELS, cpu_module
from sparse_linear._core.private import (
    count_dispatch_modes,
    has_function_mode,
    is_batched_gradient,
    is_functorch_active,
    is_jit_recording,
)
from sparse_linear._core.reference import REFERENCE, Kernels
from sparse_linear._core.validation import check_structure

_HUGE_PAGES_FROM = 4 << 20
_ORDINARY_OR_NONE = ORDINARY_TYPES | {type(None)}


class NativeKernels(Kernels):
    """Native code copies an input that is strided, negated or misaligned, but no other argument."""

    module: Any  # its operations are in csrc/bindings/operations.h

    new_result: Callable[..., Tensor] = staticmethod(Tensor.new_empty)

    def run(self, kernel: Callable[..., Any], x: Batch, *arguments: object) -> Any:
        """Passes the offsets and indices of `x` first, and on a GPU the place to run last."""
        raise NotImplementedError

    def forward(
        self, x: Batch, weight: Tensor, bias: Tensor | None, alpha: float, beta: float
    ) -> Tensor:
        out = self.new_result(weight, (*x.shape[:-1], weight.shape[1]))
        self.run(self.module.forward, x, x.values, weight, bias, out, alpha, beta)
        return out

    def quantized_forward(self, x: Batch, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        out = self.new_result(x.values, (*x.shape[:-1], weight.width))
        self.run(self.module.quantized_forward, x, x.values, weight.packed, bias, out)
        return out

    def weight_gradient(self, x: Batch, upstream: Tensor, alpha: float) -> Tensor:
        out = self.new_gradient(upstream, (x.shape[-1], upstream.shape[-1]), True)
        self.run(self.module.weight_gradient, x, x.values, x.shape[-1], upstream, out, alpha)
        return out

    def sparse_weight_gradient(self, x: Batch, upstream: Tensor, alpha: float) -> RowSparse:
        def allocate(count: int) -> RowSparse:
            rows = self.new_gradient(upstream, (count, upstream.shape[-1]), False)
            return RowSparse(upstream.new_empty(1, count, dtype=torch.int64), rows)

        arguments = (x.values, x.shape[-1], upstream, allocate, alpha)
        gradient: RowSparse = self.run(self.module.sparse_weight_gradient, x, *arguments)
        return gradient

    def values_gradient(
        self, x: Batch, upstream: Tensor, weight: Tensor, alpha: float, bias: Tensor | None = None
    ) -> Tensor:
        out = self.new_result(weight, x.indices.shape)
        self.run(self.module.values_gradient, x, upstream, weight, bias, out, alpha)
        return out


class CpuKernels(NativeKernels):
    touched_rows = NativeKernels.sparse_weight_gradient

    def __init__(self) -> None:
        """A native function that takes a method's arguments is that method."""
        self.module = cpu_module
        for name in (
            *("new_result", "new_gradient", "copy_as_matrix", "copy_as_vector", "bias_gradient"),
            *("count_columns", "is_ascending", "update", "catch_up"),
        ):
            setattr(self, name, getattr(cpu_module, name))
        self.forward = cpu_module.product  # type: ignore[method-assign, assignment]
        self.weight_gradient = cpu_module.transposed_product  # type: ignore[method-assign, assignment]
        cpu_module.use_checker(check_structure)

    def copies(self, x: Batch) -> tuple[Tensor, ...]:
        return super().copies(x) if x.values.requires_grad else self.checked_copies(x)

    def checked_copies(self, x: Batch) -> tuple[Tensor, ...]:
        sizes = x.offsets.shape[0] - 1, x.shape[-1]
        return self.run(cpu_module.checked_copies, x, x.values, *sizes)  # type: ignore[no-any-return]

    def run(self, kernel: Callable[..., Any], x: Batch, *arguments: object) -> Any:
        try:
            return kernel(x.offsets, x.indices, *arguments)
        except cpu_module.MalformedBatch:  # which says only that the batch is bad
            try:
                check_structure(x.offsets, x.indices, x.shape[-1])
            except (IndexError, ValueError) as explained:
                raise explained from None
            raise


def on_huge_pages(unwritten: Tensor) -> Tensor:
    """Asks for huge pages under a new CPU tensor, which spares it most page faults."""
    is_in_memory = HAS_KERNELS and type(unwritten) is Tensor and unwritten.is_cpu
    if is_in_memory and unwritten.nbytes >= _HUGE_PAGES_FROM:
        cpu_module.advise_huge_pages(unwritten)
    return unwritten


by_device: dict[torch.device, Kernels] = {
    torch.device("cpu"): CpuKernels() if HAS_KERNELS else REFERENCE,
    torch.device("meta"): REFERENCE,
}

# Leaves add to these. The first has, for a type of device, the function that meets a new one.
on_first_use: dict[str, Callable[[torch.device], Kernels]] = {}
in_graphs: dict[str, Kernels] = {"compile": REFERENCE, "export": REFERENCE}


def kernels_for(
    first: Tensor, second: Tensor | None = None, third: Tensor | None = None
) -> Kernels:
    """For tensors that share a device."""
    if (
        type(first) in ORDINARY_TYPES
        and type(second) in _ORDINARY_OR_NONE
        and type(third) in _ORDINARY_OR_NONE
    ):
        device = first.device
        return by_device.get(device) or on_first_use.get(device.type, fall_back)(device)
    if any(hasattr(tensor, "device_mesh") for tensor in (first, second, third)):
        warnings.warn(_DTENSOR_ADVICE, stacklevel=2)
    return REFERENCE


def fall_back(
    device: torch.device,
    cause: str = "it has no kernels for that kind of device",
    kernels: Kernels = REFERENCE,
) -> Kernels:
    by_device[device] = kernels
    if HAS_KERNELS:  # or else the import has warned
        message = f"sparse_linear will use slower plain PyTorch on {device}: {cause}"
        warnings.warn(message, stacklevel=2)
    return kernels


def traced_kernels(upstream: Tensor | None = None) -> Kernels | None:
    """None in plain eager code. Otherwise differentiable kernels, whose work a tracer can see."""
    if not (
        is_dynamo_compiling()
        or is_functorch_active()
        or forward_ad._current_level >= 0  # as in private.is_under_func, without the call
        or is_jit_recording()
        or (upstream is not None and is_batched_gradient(upstream))
        or ((count_dispatch_modes() or has_function_mode()) and _is_traced_by_mode())
    ):
        return None
    if not is_compiling():
        return REFERENCE
    if private.is_exporting():
        return in_graphs["export"]
    # A registered operator would give tangents of zero.
    return REFERENCE if private.is_under_func() else in_graphs["compile"]


def _is_traced_by_mode() -> bool:
    return is_compiling() or private.is_tracing_by_mode()


_DTENSOR_ADVICE = (
    "sparse_linear's kernels take a DTensor only in a layer that sl.distributed.shard has sharded. "
    "This one goes to slower plain PyTorch, which raises unless the other tensors are DTensors too."
)
