"""`F.embedding` and `F.embedding_bag` as products with a one-hot or multi-hot batch.

What the product cannot do goes to PyTorch's own functions, and so does a malformed call, for which
they have the errors. Tracers get those too, since every runtime knows them.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._core import streams
from sparse_linear._core.arguments import ORDINARY_TYPES, WEIGHT_TYPES, Csr, is_aligned
from sparse_linear._core.coordinates import offsets_of_lengths, row_of_each_entry
from sparse_linear._core.kernels import CpuKernels, by_device, kernels_for, traced_kernels
from sparse_linear._core.native import CPU, cpu_module
from sparse_linear._core.private import any_requires_grad, not_compiled
from sparse_linear._core.reference import REFERENCE
from sparse_linear._core.slots import memory_of, settle, slot_of
from sparse_linear._core.validation import MAX_EXTENT, check_indices, check_offsets
from sparse_linear._ops import autograd, checks

Product: TypeAlias = Callable[[SparseBatch], Tensor]  # with a sharded weight

_ID_TYPES = (torch.int32, torch.int64)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if max_norm is None and not scale_grad_by_freq and _is_for_us(input, weight, sparse):
        return (_rows_outside if is_compiling() else rows_of_ids)(
            input, weight, padding_idx, sparse
        )
    options = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    return functional.embedding(input, _for_pytorch(input, weight), *options)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    rest = (mode, sparse, per_sample_weights, include_last_offset, padding_idx)
    is_sum = mode in ("sum", "mean") and max_norm is None and not scale_grad_by_freq
    if is_sum and _is_for_us(input, weight, sparse):
        return (_sums_outside if is_compiling() else sums_of_bags)(input, weight, offsets, *rest)
    options = (offsets, max_norm, norm_type, scale_grad_by_freq, *rest)
    return functional.embedding_bag(input, _for_pytorch(input, weight), *options)


def _is_for_us(ids: Any, weight: Tensor, sparse: bool) -> bool:
    if not isinstance(ids, Tensor):
        raise TypeError(
            f"ids must be a tensor, but are {type(ids).__name__}. sl.Vocabulary and sl.hash_ids "
            "make one from labels."
        )
    if (traced := traced_kernels()) is not None:
        return autograd.must_leave_graph(traced, sparse, weight)
    table = memory_of(weight)
    return (
        type(table) in ORDINARY_TYPES
        and not hasattr(weight, "device_mesh")
        and (type(ids) is Tensor or ids.layout is torch.jagged)
        and ids.dtype in _ID_TYPES
        and table.dtype in WEIGHT_TYPES
        and table.ndim == 2
        and table.is_contiguous()
        # The product copies a table that is not aligned, which only its gradient is worth.
        and ((torch.is_grad_enabled() and any_requires_grad(weight)) or is_aligned(table))
        and ids.device == table.device
        and (table.is_cpu or table.is_cuda)
        and table.shape[0] <= MAX_EXTENT
        and not (ids.is_nested and ids.layout is not torch.jagged)
    )


def _for_pytorch(ids: Tensor, weight: Tensor) -> Tensor:
    """PyTorch's own error for a bad id has several types, and on a GPU it ends the process."""
    if traced_kernels() is not None:
        checks.note_if_traced(weight)
        return weight
    settle(weight, "a lookup with mode='max', max_norm or scale_grad_by_freq")
    if type(ids) is Tensor and ids.dtype in _ID_TYPES and not (ids.is_meta or ids.is_nested):
        streams.note_if_capturing(weight)
        if not streams.is_capturing():
            _check_ids(ids, weight.shape[0])
    return weight


def rows_of_ids(
    ids: Tensor,
    weight: Tensor,
    padding_idx: int | None,
    sparse: bool,
    product: Product | None = None,
) -> Tensor:
    if ids.is_nested:
        nested: Any = ids
        rows = rows_of_ids(nested.values(), weight, padding_idx, sparse, product)
        # These three are private until a nested tensor can be given other values.
        form = nested._ragged_idx, nested._maybe_min_seqlen, nested._maybe_max_seqlen
        return torch.nested.nested_tensor_from_jagged(
            rows, nested.offsets(), nested.lengths(), *form
        )
    flat = _flat_copy(ids, product)
    out = _multiply(_counting(flat.numel() + 1, flat), flat, None, weight, sparse, product)
    if padding_idx is not None and out.grad_fn is not None:
        if product is not None:  # a change in place would bypass a view's hook
            out = out.clone()
        assert out.grad_fn is not None
        is_padding = (flat == _row(padding_idx, weight))[:, None]
        out.grad_fn.register_prehook(functools.partial(_without_padding, is_padding))
    return out if ids.ndim == 1 else out.view(*ids.shape, out.shape[1])


def _flat_copy(ids: Tensor, product: Product | None) -> Tensor:
    """Native code needs a dimension, and nothing has checked a sharded table's ids yet."""
    kernels = kernels_for(ids) if product is None and ids.ndim > 0 else REFERENCE
    return kernels.copy_as_vector(ids)


def _row(index: int, weight: Tensor) -> int:
    return index if index >= 0 else index + weight.shape[0]


def _without_padding(is_padding: Tensor, gradients: tuple[Tensor | None]) -> Any:
    if gradients[0] is None:
        return None
    return (autograd.materialized(gradients[0]).masked_fill(is_padding, 0),)


def sums_of_bags(
    ids: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    mode: str,
    sparse: bool,
    values: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
    product: Product | None = None,
) -> Tensor:
    like = memory_of(weight)
    if values is not None:
        _check_values(values, ids, like, mode)
    are_given = offsets is not None or ids.is_nested
    starts, ids, values = _flat_bags(ids, offsets, values, include_last_offset)
    if (
        are_given
        and not streams.is_capturing()
        and (padding_idx is not None or not _is_native(like))
    ):
        check_offsets(starts, len(ids))
    if padding_idx is None:
        ids = _flat_copy(ids, product)
        values = values if values is None else values.clone(memory_format=torch.contiguous_format)
    elif streams.is_capturing():  # dropping the padding would wait
        settle(weight, "a capture")
        streams.note_if_capturing(weight)
        options = (None, 2.0, False, mode, sparse, values, True, padding_idx)
        return functional.embedding_bag(ids, weight, starts.to(ids.dtype), *options)
    else:
        is_kept = ids != _row(padding_idx, weight)
        entries, starts = is_kept.nonzero()[:, 0], offsets_of_lengths(is_kept)[starts]
        ids = ids.index_select(0, entries)
        values = values if values is None else values.index_select(0, entries)
    if mode == "sum":
        return _multiply(starts, ids, values, weight, sparse, product)
    if product is None and like.dtype.itemsize > 2 and _is_native(like):  # 16 bits would round them
        kernels: Any = by_device[CPU]
        shares = kernels.run(cpu_module.equal_shares, Csr(starts, ids, ids, like.shape[:1]), like)
        return _multiply(starts, ids, shares, weight, sparse, None)
    lengths = starts.diff().clamp_(min=1)
    if like.dtype is torch.float16:  # the sum could overflow, and a power of two scales it exactly
        scales = torch.exp2(-lengths.float().log2().ceil().clamp(max=14))
        values, lengths = scales[row_of_each_entry(starts, len(ids))], lengths * scales
    out = _multiply(starts, ids, values, weight, sparse, product)
    return (out / lengths[:, None]).to(out.dtype)


def _is_native(weight: Tensor) -> bool:
    """Whether the CPU's kernels take it, which check a batch as they read it."""
    return weight.is_cpu and type(by_device[weight.device]) is CpuKernels


def _check_values(values: Tensor, ids: Tensor, like: Tensor, mode: str) -> None:
    if mode != "sum":
        raise NotImplementedError(f"per_sample_weights need mode='sum', but it is {mode!r}")
    if values.shape != ids.shape:
        raise ValueError(
            f"per_sample_weights must have the ids' shape, {tuple(ids.shape)}, but have "
            f"{tuple(values.shape)}"
        )
    if values.device != like.device:
        raise checks.device_error("per_sample_weights", values, like)


def _flat_bags(
    ids: Any, offsets: Tensor | None, values: Any, has_end: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """New offsets that include the end, then the ids and the values."""
    if ids.ndim == 2 and ids.is_nested:
        ids, values = ids.contiguous(), values if values is None else values.contiguous().values()
        return ids.offsets().clone(), ids.values(), values
    if ids.ndim == 2 and offsets is None:
        starts = _counting(len(ids) + 1, ids) * ids.shape[1]
        return starts, ids.reshape(-1), values if values is None else values.reshape(-1)
    if ids.ndim != 1 or offsets is None or offsets.ndim != 1 or len(offsets) < has_end:
        given = "no offsets" if offsets is None else f"offsets of shape {tuple(offsets.shape)}"
        raise ValueError(
            "bags must be 2-D ids with no offsets, or 1-D ids with 1-D offsets, but got ids of "
            f"shape {tuple(ids.shape)} with {given}"
        )
    if offsets.dtype not in _ID_TYPES:
        raise TypeError(f"offsets must be int32 or int64, but are {offsets.dtype}")
    if offsets.device != ids.device:
        raise checks.device_error("offsets", offsets, ids)
    return functional.pad(offsets, (0, int(not has_end)), value=len(ids)), ids, values


def _multiply(
    offsets: Tensor,
    ids: Tensor,
    values: Tensor | None,
    weight: Tensor,
    sparse: bool,
    product: Product | None,
) -> Tensor:
    """No other code writes to these arrays."""
    slot = slot_of(weight)
    like = weight if slot is None else slot.updater.memory_of(weight)
    values = _ones(ids.numel(), like) if values is None else values.to(like.dtype)
    count = weight.shape[0] if product else like.shape[0]
    x = trusted_batch(offsets, ids, values, torch.Size((offsets.numel() - 1, count)))
    try:
        if product is not None:
            return product(x)
        kernels = kernels_for(like, values)
        if not (type(kernels) is CpuKernels or streams.is_capturing()):
            check_indices(ids, count)
        return autograd.product(kernels, x, weight, None, 1, 1, sparse, slot, owns=True)
    except IndexError:
        _check_ids(ids, count)
        raise


def _check_ids(ids: Tensor, count: int) -> None:
    if len(bad := ids[(ids < 0) | (ids >= count)]) > 0:
        advice = "Grow the table with sl.resize, or map labels with sl.Vocabulary or sl.hash_ids."
        if bad[0] == -1:
            advice = "A missing label gives -1, so fill the gaps first, or pass ids.clamp(min=0)."
        raise IndexError(f"id {int(bad[0])} is out of range for {count:,} rows. {advice}") from None


def _counting(count: int, like: Tensor) -> Tensor:
    if streams.is_on_gpu(like):
        return torch.arange(count, device=like.device)
    return _shared(torch.int64, count)


def _ones(count: int, like: Tensor) -> Tensor:
    if streams.is_on_gpu(like):
        return torch.ones(count, dtype=like.dtype, device=like.device)
    return _shared(like.dtype, count)


@functools.lru_cache(16)
def _shared(dtype: torch.dtype, count: int) -> Tensor:
    """Ones, or for integers the numbers from 0. Nothing writes to them, so lookups share them."""
    with torch.inference_mode(False):
        if count < (whole := 1 << (count - 1).bit_length()):
            return _shared(dtype, whole)[:count]
        make = torch.ones if dtype.is_floating_point else torch.arange
        return make(count, dtype=dtype, device="cpu")


_rows_outside, _sums_outside = not_compiled(rows_of_ids), not_compiled(sums_of_bags)  # the graph
