"""From ids to one-hot and multi-hot batches."""

import itertools
import operator
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.coordinates import offsets_of_lengths, unflatten
from sparse_linear._batch.dense import as_tensor, is_column, is_pandas
from sparse_linear._batch.memory import from_numpy
from sparse_linear._batch.validation import check_extent, check_real, checked_shape, refuse_tracing


def one_hot(ids: Any, num_classes: int, *, ignore_index: int = -1) -> SparseBatch:
    """A batch of shape `(..., num_classes)` with a one for each of `ids`, of shape `(...)`.

    `ids` is a tensor, an array, a list, or a pandas column of integers or categories. An id equal
    to `ignore_index`, or missing in pandas, gives an empty row.
    """
    numbers, present = _as_ids(ids)
    lengths = torch.ones(numbers.numel(), dtype=torch.int64, device=numbers.device)
    shape = checked_shape((*numbers.shape, num_classes))
    return _encode(numbers.flatten(), present, None, lengths, shape, ignore_index, is_multi=False)


def multi_hot(
    ids: Any, num_classes: int, *, values: Any = None, ignore_index: int = -1
) -> SparseBatch:
    """A batch of shape `(..., num_classes)` with a row for each bag of `ids`, of shape `(..., K)`.

    Bags given as lists may differ in length. An id repeated in a bag adds up, and one equal to
    `ignore_index` is left out. `values`, shaped like `ids`, replaces the ones and gets gradients.
    """
    flat, leading, lengths = _as_bags(ids)
    numbers, present = _as_ids(flat)
    shape = checked_shape((*leading, num_classes))
    if values is not None:
        flat, values_leading, values_lengths = _as_bags(values)
        if values_leading != leading or not torch.equal(values_lengths, lengths):
            raise ValueError("values must be shaped like ids, with one value for each id")
        if isinstance(flat, Tensor) and flat.device != numbers.device:
            raise ValueError(f"values are on {flat.device} but ids are on {numbers.device}")
        values = as_tensor(flat, "values").to(numbers.device).flatten()
        check_real(values)
    lengths = lengths.to(numbers.device)
    return _encode(numbers.flatten(), present, values, lengths, shape, ignore_index, is_multi=True)


def _encode(
    ids: Tensor,
    present: Tensor | None,
    values: Tensor | None,
    lengths: Tensor,
    shape: torch.Size,
    ignore_index: int,
    *,
    is_multi: bool,
) -> SparseBatch:
    kept = ids != operator.index(ignore_index)
    if present is not None:
        kept &= present.flatten()
    starts = offsets_of_lengths(lengths)
    is_bad = kept & ((ids < 0) | (ids >= shape[-1]))
    if is_bad.any():
        at = is_bad.nonzero()[0]
        row = torch.searchsorted(starts, at, right=True) - 1
        place = unflatten(row, shape[:-1]) + [at - starts[row]] * is_multi
        raise IndexError(
            f"id {int(ids[at])} at position {[int(i) for i in place]} is outside [0, {shape[-1]}). "
            f"Raise num_classes, or replace unknown ids with ignore_index, {ignore_index}."
        )
    indices = ids[kept]
    check_extent(len(indices), "stored entries")
    values = torch.ones(len(indices), device=ids.device) if values is None else values[kept]
    return trusted_batch(offsets_of_lengths(kept)[starts], indices, values, shape)


def _as_ids(ids: Any) -> tuple[Tensor, Tensor | None]:
    """As int64, and which are present if pandas knows."""
    if isinstance(ids, Tensor):
        refuse_tracing("encoding ids")
    present = None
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
    return ids.long(), present


def _as_bags(data: Any) -> tuple[Any, tuple[int, ...], Tensor]:
    """The items of all bags, the shape that the bags are in, and the length of each."""
    if is_column(data) and data.dtype == object:
        data = [() if gap else bag for bag, gap in zip(data, data.isna(), strict=True)]
    if hasattr(data, "shape") and getattr(data, "dtype", None) != np.dtype(object) and data.shape:
        *leading, length = data.shape
        return data, tuple(leading), torch.full(leading, length, device="cpu").flatten()
    if not _is_bag(data):
        raise TypeError(f"expected bags, of shape (..., K), but got {data!r}. See sl.one_hot.")

    leading, bags = [], [data]
    while any(_is_bag(item) for bag in bags for item in itertools.islice(bag, 1)):
        leading.append(len(bags[0]))
        is_even = all(len(bag) == leading[-1] for bag in bags)
        bags = list(itertools.chain.from_iterable(bags))
        if not is_even or not all(map(_is_bag, bags)):
            raise ValueError(
                "only the innermost lists may differ in length, and all must be as deep"
            )
    lengths = torch.tensor([len(bag) for bag in bags], device="cpu")
    if all(isinstance(bag, Tensor) for bag in bags):
        return torch.cat([bag for bag in bags if len(bag)] or bags), tuple(leading), lengths
    return list(itertools.chain.from_iterable(bags)), tuple(leading), lengths


def _is_bag(item: object) -> bool:
    is_collection = isinstance(item, Collection) and not isinstance(item, str | bytes | Mapping)
    return is_collection and getattr(item, "ndim", 1) > 0
