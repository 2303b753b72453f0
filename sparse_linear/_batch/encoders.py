"""From ids to one-hot and multi-hot batches."""

import itertools
import math
import operator
import struct
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.coordinates import offsets_of_lengths, unflatten
from sparse_linear._batch.dense import as_tensor, is_column, is_pandas
from sparse_linear._batch.host import array_of, is_readable, new_vector
from sparse_linear._batch.memory import from_numpy
from sparse_linear._batch.validation import (
    check_extent,
    check_real,
    checked_shape,
    refuse_tracing,
)
from sparse_linear._compat import never_entered_by_compiler


def one_hot(ids: Any, num_classes: int, *, ignore_index: int = -1) -> SparseBatch:
    """A batch of shape `(..., num_classes)` with a one for each of `ids`, of shape `(...)`.

    `ids` is a tensor, an array, a list, or a pandas column of integers or categories. An id equal
    to `ignore_index`, or missing in pandas, gives an empty row.
    """
    numbers, present = _as_ids(ids)
    shape = checked_shape((*numbers.shape, num_classes))
    starts = torch.arange(numbers.numel() + 1, device=numbers.device)
    return _encode(numbers.flatten(), present, None, starts, shape, ignore_index, is_multi=False)


def multi_hot(
    ids: Any, num_classes: int, *, values: Any = None, ignore_index: int = -1
) -> SparseBatch:
    """A batch of shape `(..., num_classes)` with a row for each bag of `ids`, of shape `(..., K)`.

    Bags given as lists may differ in length. An id repeated in a bag adds up, and one equal to
    `ignore_index` is left out. `values`, shaped like `ids`, replaces the ones and gets gradients.
    """
    flat, leading, starts = _as_bags(ids)
    numbers, present = _as_ids(flat)
    shape = checked_shape((*leading, num_classes))
    if values is not None:
        flat, values_leading, values_starts = _as_bags(values)
        if values_leading != leading or not torch.equal(values_starts, starts):
            raise ValueError("values must be shaped like ids, with one value for each id")
        if isinstance(flat, Tensor) and flat.device != numbers.device:
            raise ValueError(f"values are on {flat.device} but ids are on {numbers.device}")
        values = as_tensor(flat, "values").to(numbers.device).flatten()
        check_real(values)
    starts = starts.to(numbers.device)
    return _encode(numbers.flatten(), present, values, starts, shape, ignore_index, is_multi=True)


def _encode(
    ids: Tensor,
    present: Tensor | None,
    values: Tensor | None,
    starts: Tensor,
    shape: torch.Size,
    ignore_index: int,
    *,
    is_multi: bool,
) -> SparseBatch:
    ignore_index = operator.index(ignore_index)
    found = None
    if is_readable(ids):
        found = _entries_in_numpy(array_of(ids), present, starts, shape[-1], ignore_index, is_multi)
    if found is None:
        ids = ids.long()
        kept = ids != ignore_index
        if present is not None:
            kept &= present.flatten()
        is_bad = kept & ((ids < 0) | (ids >= shape[-1]))
        if is_bad.any():
            at = is_bad.nonzero()[0]
            row = torch.searchsorted(starts, at, right=True) - 1
            place = unflatten(row, shape[:-1]) + [at - starts[row]] * is_multi
            raise IndexError(
                f"id {int(ids[at])} at position {[int(i) for i in place]} is outside "
                f"[0, {shape[-1]}). Raise num_classes, or replace unknown ids with ignore_index, "
                f"{ignore_index}."
            )
        found = offsets_of_lengths(kept)[starts], ids[kept], kept
    offsets, indices, chosen = found
    check_extent(indices.shape[0], "stored entries")
    if values is None:
        values = torch.ones(indices.shape[0], device=ids.device)
    else:
        values = values.clone() if chosen is None else values[chosen]
    return trusted_batch(offsets, indices, values, shape)


@never_entered_by_compiler
def _entries_in_numpy(
    ids: NDArray[Any],
    present: Tensor | None,
    starts: Tensor,
    classes: int,
    ignore_index: int,
    is_multi: bool,
) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Offsets, indices, and which ids were kept unless all were. None if one is out of range."""
    if present is None and not 0 <= ignore_index < classes and _are_in_range(ids, classes):
        check_extent(len(ids), "stored entries")
        indices, columns = new_vector(len(ids), torch.int64)
        columns[:] = ids
        return starts, indices, None

    kept = ids != ignore_index
    if present is not None:
        kept &= array_of(present.flatten().view(torch.uint8)).view(np.bool_)
    (entries,) = kept.nonzero()
    indices, columns = new_vector(len(entries), torch.int64)
    ids.astype(np.int64, copy=False).take(entries, out=columns, mode="clip")  # "raise" buffers
    if not _are_in_range(columns, classes):
        return None
    offsets, ends = new_vector(starts.shape[0], torch.int64)
    if is_multi:
        ends[:] = entries.searchsorted(array_of(starts))
    else:  # a row for each id, which is too many to search for
        ends[0], ends[1:] = 0, kept
        offsets.cumsum_(0)
    return offsets, indices, torch.from_numpy(entries)


def _are_in_range(ids: NDArray[Any], classes: int) -> bool:
    unsigned = ids.view(f"u{ids.itemsize}")  # so that a negative id is a large one
    # Padding mostly shows early, which saves a pass over the rest.
    blocks = (unsigned[at : at + 2**18] for at in range(0, len(ids), 2**18))
    return all(int(block.max()) < classes for block in blocks)


def _as_ids(ids: Any) -> tuple[Tensor, Tensor | None]:
    """As int32 or int64, and which are present if pandas knows."""
    if isinstance(ids, Tensor):
        refuse_tracing("encoding ids")
    present = None
    if type(ids) is list and (packed := _packed_integers([ids])) is not None:
        ids = packed
    if is_pandas(ids, "DataFrame"):
        if any(dtype.name == "category" for dtype in ids.dtypes):
            raise TypeError("each categorical column has its own codes; sl.cat their one_hots")
        columns = [_as_ids(column)[0] for _, column in ids.items()]
        return torch.stack(columns, 1), from_numpy(ids.notna().to_numpy())
    if is_column(ids):
        present = from_numpy(~np.asarray(ids.isna()))
        if ids.dtype.kind in "iu":
            ids = ids.fillna(0)
    ids = as_tensor(ids, "ids")
    if ids.numel() > 0 and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        advice = "Cast them to int64, or in pandas to 'Int64', which allows missing values."
        if ids.dim() > 0 and ((ids == 0) | (ids == 1)).all():
            advice = "They look one-hot already: pass them to the layer, or to sl.as_batch."
        raise TypeError(f"ids must be integers, but are {ids.dtype}. {advice}")
    if ids.dtype == torch.uint64 and (ids.long() < 0).any():
        raise IndexError("an id is 2^63 or more. Reduce hashed ids modulo num_classes.")
    return ids if ids.dtype == torch.int32 else ids.long(), present


def _as_bags(data: Any) -> tuple[Any, tuple[int, ...], Tensor]:
    """The items of all bags, the shape that the bags are in, and their offsets."""
    if is_column(data) and data.dtype == object:
        data = [() if gap else bag for bag, gap in zip(data, data.isna(), strict=True)]
    if hasattr(data, "shape") and getattr(data, "dtype", None) != np.dtype(object) and data.shape:
        *leading, length = data.shape
        return data, tuple(leading), torch.arange(math.prod(leading) + 1, device="cpu") * length
    if not _is_bag(data):
        raise TypeError(f"expected bags, of shape (..., K), but got {data!r}. See sl.one_hot.")

    leading, bags = [], [data]
    while not {*map(type, _first_items(bags))} <= {int, float} and any(
        map(_is_bag, _first_items(bags))
    ):
        leading.append(len(bags[0]))
        is_even = all(len(bag) == leading[-1] for bag in bags)
        bags = list(itertools.chain.from_iterable(bags))
        if not is_even or not ({*map(type, bags)} == {list} or all(map(_is_bag, bags))):
            raise ValueError(
                "only the innermost lists may differ in length, and all must be as deep"
            )
    lengths = torch.from_numpy(np.array([0, *map(len, bags)], np.int64))
    return _joined(bags), tuple(leading), lengths.cumsum(0)


def _joined(bags: list[Any]) -> Any:
    if all(isinstance(bag, Tensor) for bag in bags):
        return torch.cat([bag for bag in bags if len(bag)] or bags)
    if all(type(bag) is np.ndarray for bag in bags):
        filled = [bag for bag in bags if len(bag)]
        if len({bag.dtype for bag in filled}) == 1 and filled[0].dtype.kind in "biuf":
            return np.concatenate(filled)
    packed = _packed_integers(bags)
    return list(itertools.chain.from_iterable(bags)) if packed is None else packed


@never_entered_by_compiler
def _packed_integers(bags: list[Any]) -> NDArray[np.int64] | None:
    """The items of all bags, or None if they may be anything but integers that fit int64.

    `struct` is quicker than `np.fromiter`, which would also take 1.5 and "1" for 1.
    """
    if type(next(_first_items(bags), None)) is not int:
        return None
    lengths = [*map(len, bags)]
    packers = {length: struct.Struct(f"{length}q").pack for length in {*lengths}}
    packed = np.empty(sum(lengths), np.int64)
    memory, start = packed.data.cast("B"), 0
    try:
        for bag, length in zip(bags, lengths, strict=True):
            end = start + 8 * length
            memory[start:end] = packers[length](*bag)
            start = end
    except (struct.error, TypeError):
        return None
    return packed


def _first_items(bags: list[Any]) -> Iterator[Any]:
    return map(next, map(iter, filter(len, bags)))


def _is_bag(item: object) -> bool:
    is_collection = isinstance(item, Collection) and not isinstance(item, str | bytes | Mapping)
    return is_collection and getattr(item, "ndim", 1) > 0
