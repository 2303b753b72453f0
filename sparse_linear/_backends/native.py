"""The native kernels, for the CPU and for CUDA alike. This module allocates their results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparse_linear._backends.arguments import (
    Clock,
    Gradient,
    MissedSteps,
    PaddedRows,
    QuantizedWeight,
    RowSparse,
    Rule,
    WeightAndMoments,
)
from sparse_linear._backends.devices import Device
from sparse_linear._backends.reference import Backend
from sparse_linear._batch import SparseBatch
from sparse_linear._batch.memory import plain
from sparse_linear._batch.validation import check_structure
from sparse_linear._native import cpu_module


class NativeBackend(Backend):
    def __init__(self, device: Device) -> None:
        self.device, self.kernels = device, device.module

    def forward(
        self, x: SparseBatch, weight: Tensor, bias: Tensor | None, alpha: float, beta: float
    ) -> Tensor:
        out = self.device.new_result(weight, (*x.shape[:-1], weight.shape[1]))
        bias = None if bias is None else plain(bias)
        self._run(self.kernels.forward, x, plain(x.values), plain(weight), bias, out, alpha, beta)
        return out

    def quantized_forward(
        self, x: SparseBatch, weight: QuantizedWeight, bias: Tensor | None
    ) -> Tensor:
        out = self.device.new_result(x.values, (*x.shape[:-1], weight.width))
        bias = None if bias is None else plain(bias)
        self._run(
            self.kernels.quantized_forward, x, plain(x.values), plain(weight.packed), bias, out
        )
        return out

    def weight_gradient(self, x: SparseBatch, upstream: Tensor, alpha: float) -> Tensor:
        features, kernel = x.shape[-1], self.kernels.weight_gradient
        out = self.device.new_dense_gradient(upstream, features, upstream.shape[-1])
        self._run(kernel, x, plain(x.values), features, plain(upstream), out, alpha)
        return out

    def sparse_weight_gradient(self, x: SparseBatch, upstream: Tensor, alpha: float) -> RowSparse:
        def allocate(count: int) -> RowSparse:
            values = self.device.new_gradient(upstream, count, upstream.shape[-1])
            return RowSparse(upstream.new_empty(1, count, dtype=torch.int64), values)

        arguments = (plain(x.values), x.shape[-1], plain(upstream), allocate, alpha)
        gradient: RowSparse = self._run(self.kernels.sparse_weight_gradient, x, *arguments)
        return gradient

    def padded_weight_gradient(self, x: SparseBatch, upstream: Tensor, alpha: float) -> PaddedRows:
        features = x.shape[-1]
        size = min(x.nnz, features) if len(x.offsets) > 1 else 0
        row_ids, coo_ids = (upstream.new_empty(1, size, dtype=torch.int64) for _ in range(2))
        values = self.device.new_gradient(upstream, size, upstream.shape[-1])
        out, kernel = PaddedRows(row_ids, values, coo_ids), self.kernels.padded_weight_gradient
        self._run(kernel, x, plain(x.values), features, plain(upstream), out, alpha)
        return out

    def values_gradient(
        self,
        x: SparseBatch,
        upstream: Tensor,
        weight: Tensor,
        alpha: float,
        bias: Tensor | None = None,
    ) -> Tensor:
        out = self.device.new_result(weight, (x.nnz,))
        bias = None if bias is None else plain(bias)
        self._run(self.kernels.values_gradient, x, plain(upstream), plain(weight), bias, out, alpha)
        return out

    def bias_gradient(self, upstream: Tensor, beta: float) -> Tensor:
        if not hasattr(self.kernels, "bias_gradient"):  # on a GPU, torch.sum is reproducible
            return super().bias_gradient(upstream, beta)
        out = upstream.new_empty(upstream.shape[-1])
        self.device.run(self.kernels.bias_gradient, plain(upstream), out, beta)
        return out

    def update(
        self,
        tensors: WeightAndMoments,
        gradient: Gradient,
        rule: Rule,
        every_row: bool,
        clock: Clock | Tensor | None = None,
        history: Any = None,
    ) -> bool:
        arguments = (tensors, gradient.row_ids, gradient.values, rule, every_row)
        if not isinstance(clock, Clock):
            return bool(self.device.run(self.kernels.update, *arguments, clock, history))
        steps = (
            None if clock.steps is None else clock.steps.view(1)
        )  # the bindings need a dimension
        timing = (clock.lr.view(1), steps, clock.schedule)
        self.device.run(self.kernels.update_by_clock, *arguments, *timing)
        return True

    def catch_up(
        self, tensors: WeightAndMoments, indices: Tensor | None, missed: MissedSteps, mark: int
    ) -> None:
        self.device.run(self.kernels.catch_up, tensors, indices, *missed, mark)

    def _run(self, kernel: Callable[..., Any], x: SparseBatch, *arguments: object) -> Any:
        try:
            return self.device.run(kernel, x.offsets, x.indices, *arguments)
        except cpu_module.MalformedBatch as error:
            unexplained = error
        check_structure(x.offsets, x.indices, x.shape[-1])
        raise unexplained
