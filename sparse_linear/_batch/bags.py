"""Takes bags apart, however they are stored: their items in one run, and where each bag starts."""

import itertools
import math
import struct
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparse_linear._batch.columnar import is_columnar, lists_in
from sparse_linear._batch.dense import codes_of, is_column, is_missing
from sparse_linear._core.private import never_entered_by_compiler
from sparse_linear._core.validation import check_offsets

_UNEVEN = "only the innermost lists may differ in length, and all must be as deep"


class Bags(NamedTuple):
    items: Any  # in order, once flattened
    shape: tuple[int, ...]
    starts: Tensor


def as_bags(data: Any) -> Bags:
    if isinstance(data, Tensor):
        if data.is_nested:
            return _of_nested_tensor(data)
    elif (lists := lists_in(data)) is not None:
        return _of_list_column(*lists)
    elif is_columnar(data) and len(getattr(data, "shape", [0])) == 1:
        if str(getattr(data, "dtype", "")) != "Object":
            return Bags(data, (), _starts_of([len(data)]))
        data = data.to_list()
    elif is_column(data) and data.dtype == object:
        data = data.tolist()
    if len(getattr(data, "shape", ())) > 0 and getattr(data, "dtype", None) != np.dtype(object):
        *leading, length = data.shape
        starts = torch.arange(math.prod(leading) + 1, device="cpu") * length
        return Bags(data, tuple(leading), starts)
    if not is_bag(data):
        raise TypeError(f"expected bags, of shape (..., K), but got {data!r}. See sl.one_hot.")
    return _of_collections(data)


def _starts_of(lengths: Any) -> Tensor:
    padded = np.concatenate([[0], lengths], dtype=np.int64, casting="unsafe")
    return torch.from_numpy(padded).cumsum(0)


def _of_nested_tensor(data: Any) -> Bags:
    if data.layout != torch.jagged or data.dim() != 2:
        return _of_collections(list(data.unbind()))
    data = data.contiguous()  # closes any holes between the bags
    items, starts = data.values(), data.offsets().long().cpu()
    items, starts = items[int(starts[0]) : int(starts[-1])], starts - starts[0]
    check_offsets(starts, len(items))
    return Bags(items, (len(starts) - 1,), starts)


def _of_list_column(lengths: NDArray[Any], items: Any) -> Bags:
    shape = [len(lengths)]
    while (inner := lists_in(items)) is not None:
        shape.append(int(lengths.max(initial=0)))
        if (lengths != shape[-1]).any():
            raise ValueError(_UNEVEN)
        lengths, items = inner
    return Bags(items, tuple(shape), _starts_of(lengths))


def _of_collections(data: Any) -> Bags:
    shape: list[int] = []
    bags = [data]
    while _holds_bags(bags, is_outermost=not shape):
        shape.append(len(bags[0]))
        is_even = all(len(bag) == shape[-1] for bag in bags)
        bags = list(itertools.chain.from_iterable(bags))
        if {*map(type, bags)} != {list}:
            bags = [() if is_missing(bag) else bag for bag in bags]
            if not {*map(type, bags)} <= {list, tuple, np.ndarray, Tensor}:
                bags = [*map(_iterable, bags)]
            is_even = is_even and all(map(is_bag, bags))
        if not is_even:
            raise ValueError(_UNEVEN)
    return Bags(_joined(bags), tuple(shape), _starts_of([*map(len, bags)]))


def _iterable(bag: Any) -> Any:
    """Arrow's own scalars match no id, and a categorical's NaN would make floats of the rest."""
    if codes_of(bag) is not None:
        return [None if is_missing(item) else item for item in bag]
    return bag.to_pylist() if hasattr(bag, "to_pylist") else bag


def _holds_bags(collections: list[Any], is_outermost: bool) -> bool:
    """Judged by the first item of each that is not missing."""
    if not is_outermost and {*map(type, _first_items(collections))} <= {int, str}:
        return False
    firsts = [next(itertools.filterfalse(is_missing, items), None) for items in collections]
    if is_outermost and firsts[0] is None:  # rows that are all missing are still rows
        return len(collections[0]) > 0
    return any(map(is_bag, firsts))


def _joined(bags: list[Any]) -> Any:
    filled = [bag for bag in bags if len(bag)] or bags
    if all(isinstance(bag, Tensor) for bag in filled):
        return torch.cat(filled)
    if all(type(bag) is np.ndarray for bag in filled):
        dtype, *others = {bag.dtype for bag in filled}
        if not others and dtype.kind in "biuf":
            return np.concatenate(filled)
    packed = packed_integers(bags)
    return list(itertools.chain.from_iterable(bags)) if packed is None else packed


@never_entered_by_compiler
def packed_integers(bags: list[Any]) -> NDArray[np.int64] | None:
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
    return (next(iter(bag)) for bag in bags if len(bag))


def is_bag(item: object) -> bool:
    is_collection = isinstance(item, Collection) and not isinstance(item, str | bytes | Mapping)
    return (is_collection or is_columnar(item)) and getattr(item, "ndim", 1) > 0
