"""The native CPU kernels. This module allocates their results."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from typing_extensions import TypeVarTuple, Unpack  # PyTorch depends on it

from sparse_linear._backends.arguments import Missed, RowSparse, Rule, Trained
from sparse_linear._batch import SparseBatch
from sparse_linear._batch.memory import new_gradient, on_huge_pages, plain
from sparse_linear._batch.validation import check_structure
from sparse_linear._native import cpu_module

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


def forward(
    x: SparseBatch, weight: Tensor, bias: Tensor | None, alpha: float, beta: float
) -> Tensor:
    out = on_huge_pages(weight.new_empty((*x.shape[:-1], weight.shape[1])))
    bias = None if bias is None else plain(bias)
    _run(cpu_module.forward, x, plain(x.values), plain(weight), bias, out, alpha, beta)
    return out


def weight_gradient(x: SparseBatch, upstream: Tensor, alpha: float) -> Tensor:
    features = x.shape[-1]
    out = new_gradient(upstream, features, upstream.shape[-1], zeroed=True)
    _run(cpu_module.weight_gradient, x, plain(x.values), features, plain(upstream), out, alpha)
    return out


def sparse_weight_gradient(x: SparseBatch, upstream: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    def allocate(count: int) -> tuple[Tensor, Tensor]:
        columns = upstream.new_empty(count, dtype=torch.int64)
        return columns, new_gradient(upstream, count, upstream.shape[-1], zeroed=False)

    kernel = cpu_module.sparse_weight_gradient
    return _run(kernel, x, plain(x.values), x.shape[-1], plain(upstream), allocate, alpha)


def values_gradient(x: SparseBatch, upstream: Tensor, weight: Tensor, alpha: float) -> Tensor:
    out = weight.new_empty(x.nnz)
    _run(cpu_module.values_gradient, x, plain(upstream), plain(weight), out, alpha)
    return out


def bias_gradient(upstream: Tensor, beta: float) -> Tensor:
    out = upstream.new_empty(upstream.shape[-1])
    cpu_module.bias_gradient(plain(upstream), out, beta, torch.get_num_threads())
    return out


def update(trained: Trained, gradient: RowSparse, rule: Rule, every_row: bool) -> None:
    cpu_module.update(trained, *gradient, rule, every_row, torch.get_num_threads())


def catch_up(trained: Trained, indices: Tensor | None, missed: Missed, mark: int) -> None:
    cpu_module.catch_up(trained, indices, *missed, mark, torch.get_num_threads())


def _run(
    kernel: Callable[[Tensor, Tensor, Unpack[_Arguments], int], _Result],
    x: SparseBatch,
    *arguments: Unpack[_Arguments],
) -> _Result:
    try:
        return kernel(x.offsets, x.indices, *arguments, torch.get_num_threads())
    except cpu_module.MalformedBatch as error:
        unexplained = error
    check_structure(x.offsets, x.indices, x.shape[-1])
    raise unexplained
