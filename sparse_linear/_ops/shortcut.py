"""The usual CPU inference call, in as few steps as it can take.

For a small batch the checks in `addmm` cost more than the product. Native code makes most of them
again anyway, so this calls it first, and leaves whatever it refuses for `addmm` to cast or explain.
"""

import torch
from torch import Tensor

from sparse_linear._backends import NATIVE_CPU, ORDINARY_TYPES, by_device
from sparse_linear._backends.devices import HUGE_PAGES_FROM
from sparse_linear._batch import SparseBatch
from sparse_linear._compat import is_any_autocast_enabled, is_transforming
from sparse_linear._native import cpu_module

_CPU = torch.device("cpu")


def try_forward(x: SparseBatch, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """`x @ weight + bias` with no graph, or None if that needs more than the kernel."""
    values, shape = x.values, x.shape
    if not (
        type(weight) in ORDINARY_TYPES
        and type(values) in ORDINARY_TYPES
        and not (is_any_autocast_enabled() or is_transforming())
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
