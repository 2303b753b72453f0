"""The native CUDA kernels. This module gives them PyTorch's memory and stream."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparse_linear._backends import reference
from sparse_linear._backends.arguments import Missed, RowSparse, Rule, Trained
from sparse_linear._batch import SparseBatch
from sparse_linear._batch.memory import plain
from sparse_linear._compat import current_stream_handle

_Result = TypeVar("_Result")


class CudaBackend:
    """The back end of one GPU. Only `sparse_weight_gradient` waits for it, and only once."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self.module, self.device = module, device

    def forward(
        self, x: SparseBatch, weight: Tensor, bias: Tensor | None, alpha: float, beta: float
    ) -> Tensor:
        out = self.empty((*x.shape[:-1], weight.shape[1]), weight.dtype)
        bias = None if bias is None else plain(bias)
        self.queue(self.module.forward, *_parts(x), plain(weight), bias, out, alpha, beta)
        return out

    def weight_gradient(self, x: SparseBatch, upstream: Tensor, alpha: float) -> Tensor:
        features = x.shape[-1]
        out = upstream.new_zeros((features, upstream.shape[-1]))
        self.queue(self.module.weight_gradient, *_parts(x), features, plain(upstream), out, alpha)
        return out

    def sparse_weight_gradient(
        self, x: SparseBatch, upstream: Tensor, alpha: float
    ) -> tuple[Tensor, Tensor]:
        def allocate(size: int) -> tuple[Tensor, Tensor]:
            rows = self.empty((size, upstream.shape[-1]), upstream.dtype)
            return self.empty((size,), torch.int64), rows

        if x.nnz == 0:
            return allocate(0)
        count = self.workspace(1)
        arguments = (x.shape[-1], plain(upstream), count, lambda: allocate(int(count)), alpha)
        columns, rows = self.queue(self.module.sparse_weight_gradient, *_parts(x), *arguments)
        return columns, rows

    def values_gradient(
        self, x: SparseBatch, upstream: Tensor, weight: Tensor, alpha: float
    ) -> Tensor:
        out = self.empty((x.nnz,), weight.dtype)
        arguments = (x.offsets, x.indices, plain(upstream), plain(weight), out, alpha)
        self.queue(self.module.values_gradient, *arguments)
        return out

    def bias_gradient(self, upstream: Tensor, beta: float) -> Tensor:
        return reference.bias_gradient(upstream, beta)  # one reproducible torch.sum

    def update(self, trained: Trained, gradient: RowSparse, rule: Rule, every_row: bool) -> None:
        self.queue(self.module.update, trained, *gradient, rule, every_row)

    def catch_up(self, trained: Trained, indices: Tensor | None, missed: Missed, mark: int) -> None:
        self.queue(self.module.catch_up, trained, indices, *missed, mark)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def workspace(self, words: int) -> Tensor:
        return self.empty((words,), torch.int32)

    def queue(self, kernel: Callable[..., _Result], *arguments: object) -> _Result:
        index = self.device.index
        place = (index, current_stream_handle(index), self.workspace)
        if torch.cuda.current_device() == index:
            return kernel(*arguments, place)
        with torch.cuda.device(index):
            return kernel(*arguments, place)


def _parts(x: SparseBatch) -> tuple[Tensor, Tensor, Tensor]:
    return x.offsets, x.indices, plain(x.values)
