"""Where the native and compiled routes meet a back end. Whatever reads a weight starts here."""

import torch
from torch import Tensor

from sparse_linear._backends import NATIVE_CPU, ORDINARY_TYPES, backend_for, by_device
from sparse_linear._backends.devices import HUGE_PAGES_FROM
from sparse_linear._batch import SparseBatch
from sparse_linear._compat import is_any_autocast_enabled
from sparse_linear._native import cpu_module
from sparse_linear._training.state import with_current_rows

_CPU = torch.device("cpu")


def forward(
    x: SparseBatch,
    weight: Tensor,
    bias: Tensor | None,
    alpha: float,
    beta: float,
    is_training: bool = False,
) -> Tensor:
    weight = with_current_rows(weight, x.indices, is_training)
    return backend_for(weight, x.values, bias).forward(x, weight, bias, alpha, beta)


def values_gradient(
    x: SparseBatch,
    upstream: Tensor,
    weight: Tensor,
    alpha: float,
    bias: Tensor | None = None,
    is_training: bool = False,
) -> Tensor:
    weight = with_current_rows(weight, x.indices, is_training)
    bias = None if bias is None else with_current_rows(bias, x.indices, is_training)
    return backend_for(upstream, weight, bias).values_gradient(x, upstream, weight, alpha, bias)


def try_forward(x: SparseBatch, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """The usual CPU inference call on unchecked arguments, or None if it needs more than a kernel.

    For a small batch the checks in `addmm` cost more than the product. Native code makes most of
    them again anyway, so whatever it refuses is left for `addmm` to cast or explain.
    """
    values, shape = x.values, x.shape
    if not (
        type(weight) in ORDINARY_TYPES
        and type(values) in ORDINARY_TYPES
        and not is_any_autocast_enabled()
        and weight.is_cpu
        and values.dtype is weight.dtype
        and not (weight.is_neg() or values.is_neg())
        and (
            bias is None or (type(bias) in ORDINARY_TYPES and bias.ndim == 1 and not bias.is_neg())
        )
        and by_device.get(_CPU) is NATIVE_CPU
    ):
        return None
    try:
        (rows, given), (features, width) = shape, weight.shape
        if given != features or rows * width * 4 >= HUGE_PAGES_FROM:
            return None
        out = weight.new_empty(rows, width)
        threads = torch.get_num_threads()
        cpu_module.forward(x.offsets, x.indices, values, weight, bias, out, 1.0, 1.0, threads)
    except (BufferError, RuntimeError, TypeError, ValueError):
        return None
    return out
