"""What makes a sparse matrix well formed, and the errors that say why one is not."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from sparse_linear._core.native import HAS_KERNELS, cpu_module
from sparse_linear._core.private import (
    is_tracing,
    is_tracing_by_mode,
    is_under_func,
    never_entered_by_compiler,
)

MAX_EXTENT = 2**31 - 1

_WAYS_OUT = {
    "features": "Hash or prune the features.",
    "negatives": "Use negatives=None for the exact loss.",
    "rows": "Split it into smaller batches.",
    "stored entries": "Split it into smaller batches.",
}


def check_extent(count: int, what: str) -> None:
    if not is_compiling() and count > MAX_EXTENT:  # in a graph it may not be known yet
        raise ValueError(f"got {count:,} {what}; the limit is {MAX_EXTENT:,}. {_WAYS_OUT[what]}")


TRACING_ADVICE = (
    "Use torch.compile on a SparseBatch, or sl.export.to_program(model, example), whose result "
    "takes any batch."
)


def refuse_tracing(what: str, is_traced: Callable[[], bool] = is_tracing) -> None:
    """For work whose sizes depend on the data, or that native code does unseen."""
    if not is_compiling() and is_traced():
        raise RuntimeError(
            f"{what} cannot be traced by torch.jit.trace or make_fx: the graph would be right "
            f"only for this example. Do it outside the traced function. {TRACING_ADVICE}"
        )


def checked_shape(shape: Iterable[Any]) -> torch.Size:
    try:
        sizes: list[Any] = [
            n if isinstance(n, int | torch.SymInt) else operator.index(n) for n in shape
        ]
    except TypeError:
        raise TypeError(f"shape must be integers, (..., features), but is {shape!r}") from None
    if not sizes or any(size < 0 for size in sizes):
        raise ValueError(f"shape must be (..., features), none negative, but is {tuple(sizes)}")
    check_extent(sizes[-1], "features")
    check_extent(math.prod(sizes[:-1]), "rows")
    return torch.Size(sizes)


def checked_dims(dim: int | Iterable[int] | None, shape: torch.Size) -> set[int]:
    """None, or none at all, means every one."""
    given = [] if dim is None else [*dim] if isinstance(dim, Iterable) else [dim]
    for at in map(operator.index, given):
        if not -len(shape) <= at < len(shape):
            raise IndexError(f"there is no dim {at} in a batch of shape {tuple(shape)}")
    dims = {at % len(shape) for at in map(operator.index, given)}
    if len(dims) < len(given):
        raise ValueError(f"dim names a dimension twice: {dim}")
    return dims or {*range(len(shape))}


def check_real(values: Tensor) -> None:
    if values.is_complex():
        raise TypeError(
            f"values must be real, integer or boolean, but are {values.dtype}. "
            "Pass the real and imaginary parts as separate features."
        )


def check_indices(indices: Tensor, size: int, axis: str = "column") -> None:
    if indices.is_meta or indices.numel() == 0:
        return
    least, greatest = torch.stack(torch.aminmax(indices)).tolist()
    if least < 0 or greatest >= size:
        entry = int(((indices < 0) | (indices >= size)).nonzero()[0])
        raise IndexError(
            f"stored entry {entry} has {axis} {int(indices[entry])}, but there are {size} {axis}s, "
            f"so it must be in [0, {size}). Drop the entry or correct the matrix's shape."
        )


def check_offset_count(offsets: Tensor, rows: int, axis: str = "row") -> None:
    if offsets.numel() != rows + 1:
        raise ValueError(
            f"{rows:,} {axis}s need {rows + 1:,} offsets (where each starts, and where the last "
            f"ends), but got {offsets.numel():,}"
        )


@never_entered_by_compiler
def check_structure(offsets: Tensor, indices: Tensor, size: int, axis: str = "column") -> None:
    """Checks the numbers in compressed offsets and indices. It waits for their device."""
    if is_tracing_by_mode() and not type(offsets) is type(indices) is Tensor:
        return None  # fake tensors have no numbers
    if HAS_KERNELS and offsets.is_cpu and not is_under_func():  # whose tensors have no memory
        try:
            return cpu_module.validate(offsets, indices, size)
        except cpu_module.MalformedBatch:
            pass  # the slower checks below can tell what is wrong
    if not offsets.is_meta:
        check_offsets(offsets, indices.numel())
    return check_indices(indices, size, axis)


def check_offsets(offsets: Tensor, nnz: int) -> None:
    descents = offsets[1:] < offsets[:-1]
    first, last, descends = torch.stack([offsets[0], offsets[-1], descents.any()]).tolist()
    if first != 0:
        raise ValueError(f"offsets must start at 0, but start at {first}. Subtract it from each.")
    if descends:
        at = int(descents.nonzero()[0])
        raise ValueError(
            f"offsets must never decrease, but offsets[{at}] is {int(offsets[at])} and "
            f"offsets[{at + 1}] is {int(offsets[at + 1])}. They are running totals of row lengths."
        )
    if last != nnz:
        raise ValueError(
            f"offsets must end at the number of stored entries, {nnz}, but end at {last}. "
            "If the arrays were changed in place, build the batch again."
        )
