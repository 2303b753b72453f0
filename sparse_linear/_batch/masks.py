"""Dropping stored entries at random."""

import torch
from torch import Tensor

from sparse_linear._batch.batch import SparseBatch
from sparse_linear._core.arguments import ORDINARY_TYPES, WEIGHT_TYPES
from sparse_linear._core.native import HAS_KERNELS, cpu_module
from sparse_linear._core.private import (
    is_tracing,
    is_under_func,
    never_entered_by_compiler,
    outside_transforms,
)


def dropped(batch: SparseBatch, p: float, training: bool) -> SparseBatch:
    values = batch.values
    if not (training is True and 0 < p < 1 and _takes_one_cpu_mask(values)):
        return batch.with_values(torch.nn.functional.dropout(values, p, training))
    if is_under_func():
        with outside_transforms():
            factors = _random_factors(batch.nnz, float(p), values.dtype)
        values = values * factors
    else:
        factors = _random_factors(batch.nnz, float(p), values.dtype)
        values = values * factors if values.requires_grad else factors.mul_(values)
    return batch._with_own_values(values)


def _takes_one_cpu_mask(values: Tensor) -> bool:
    if not HAS_KERNELS or torch.compiler.is_compiling() or is_tracing():
        return False
    if not (type(values) in ORDINARY_TYPES and values.is_cpu and values.dtype in WEIGHT_TYPES):
        return False
    # An empty draw gains a dimension where vmap wants a different mask for each sample.
    return not is_under_func() or torch.func.debug_unwrap(torch.rand(0, device="cpu")).dim() == 1


@never_entered_by_compiler
def _random_factors(count: int, p: float, dtype: torch.dtype) -> Tensor:
    """Zero or `1 / (1 - p)` for each entry. PyTorch's generator is slow, so gives only the seed."""
    seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
    factors = torch.empty(count, dtype=dtype, device="cpu")
    cpu_module.dropout_factors(factors, p, seed)
    return factors
