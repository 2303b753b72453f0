"""Labels as keys of a dict, which are equal whichever library stored them."""

import datetime as dt
import numbers
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparse_linear._batch.columnar import (
    columns_of,
    has_time_zone,
    is_columnar,
    items_and_gaps,
    out_of_pandas,
)
from sparse_linear._batch.dense import codes_of, is_column, is_missing

FLOATS = {float, np.float64, np.float32, np.float16}

_NOT_KEYS = (Tensor, type(np.ma.masked), dt.date, dt.timedelta, np.datetime64, np.timedelta64)
_KINDS: dict[str, Any] = {
    "numbers": numbers.Number | np.bool_,
    "strings": str,
    "bytes": bytes,
    "durations": dt.timedelta,
    "other objects": object,
}


@dataclass(frozen=True)
class FineTime:
    """Python's own times end at microseconds."""

    coarse: dt.datetime | dt.timedelta
    nanoseconds: int


def as_labels(data: Any) -> NDArray[Any]:
    """An array of objects in the data's shape, with None for a gap that only a mask shows."""
    if columns := columns_of(data):
        return np.column_stack([as_labels(column) for _, column in columns])
    first = data[0] if isinstance(data, list | tuple) and data else None
    if is_columnar(first) or getattr(first, "ndim", 0) > 0:
        rows = [*map(as_labels, data)]
        if len({row.shape for row in rows}) > 1:
            raise TypeError("these rows of labels differ in length. For bags, see sl.multi_hot.")
        return np.stack(rows)
    data, gaps, is_utc = out_of_pandas(data), None, False
    if (codes := codes_of(data)) is not None:
        return np.append(as_labels(data.dtype.categories), np.array([None]))[codes]
    if isinstance(data, Tensor):
        data = np.array(data.tolist(), np.float32 if data.dtype == torch.float32 else object)
    elif is_columnar(data):
        is_utc, (data, gaps) = has_time_zone(data), items_and_gaps(data)
    elif isinstance(data, np.ma.MaskedArray):
        data, gaps = data.data, np.ma.getmaskarray(data)
    elif is_column(data) and data.dtype.kind == "f":
        data = np.asarray(data)

    if isinstance(data, np.ndarray) and data.dtype.kind in "mM":
        labels = _times(data, is_utc)
    elif isinstance(data, np.ndarray) and data.dtype == np.float32:  # whose type shows rounding
        labels = np.fromiter(data.flat, object, data.size).reshape(data.shape)
    else:
        labels = np.array(data, dtype=object)
        if any(issubclass(kind, _NOT_KEYS) for kind in {*map(type, labels.flat)}):
            keys = np.fromiter(map(_as_key, labels.flat), object, labels.size)
            labels = keys.reshape(labels.shape)
    if gaps is not None:
        labels[gaps] = None
    return labels


def _times(times: NDArray[Any], is_utc: bool = False) -> NDArray[Any]:
    distinct, places = np.unique(times, return_inverse=True)
    coarse = distinct.astype(f"{times.dtype.kind}8[us]")
    keys = coarse.astype(object)
    (known,) = (~np.isnat(distinct)).nonzero()
    if is_utc:
        keys[known] = [key.replace(tzinfo=dt.timezone.utc) for key in keys[known]]
    for at in known[(coarse != distinct)[known]]:
        keys[at] = FineTime(keys[at], int((distinct[at] - coarse[at]) // np.timedelta64(1, "ns")))
    return keys[places.ravel()].reshape(times.shape)


def _as_key(label: Any) -> object:
    if isinstance(label, Tensor):
        return label.item()
    if is_missing(label):
        return None
    is_utc = isinstance(label, dt.datetime) and label.tzinfo is not None
    if isinstance(label, dt.datetime | dt.timedelta) and hasattr(label, "asm8"):  # from pandas
        label = label.asm8
    elif is_utc:  # an hour that comes twice equals no time in another zone
        return label.astimezone(dt.timezone.utc)
    if isinstance(label, np.datetime64 | np.timedelta64):
        return _times(np.array([label]), is_utc)[0]
    if isinstance(label, dt.date) and not isinstance(label, dt.datetime):
        return dt.datetime.combine(label, dt.time())
    return label


def kinds_of(labels: Collection[Any]) -> set[str]:
    """Labels of two kinds are never equal."""
    examples = dict(zip(map(type, labels), labels, strict=True))
    has_times = any(issubclass(kind, dt.datetime | FineTime) for kind in examples)
    return {*map(_kind_of, labels if has_times else examples.values())}


def _kind_of(label: object) -> str:
    label = label.coarse if isinstance(label, FineTime) else label
    if isinstance(label, dt.datetime):
        return "times with a time zone" if label.tzinfo else "dates or times with no time zone"
    return next(name for name, kind in _KINDS.items() if isinstance(label, kind))


def refuse_rounded(labels: Collection[Any], name: str) -> None:
    """For labels that are compared with integers. A large float stands for several of those."""
    for kind in {*map(type, labels)} & FLOATS:
        floats = np.array([label for label in labels if type(label) is kind])
        is_large = np.isfinite(floats) & (abs(floats) >= 2.0 ** (np.finfo(kind).nmant + 1))
        if is_large.any():
            raise ValueError(
                f"{name} {floats[is_large][0]:.0f} is a {floats.dtype}, which cannot tell it from "
                "the integers next to it. Store them as integers from the start: in pandas as "
                "'Int64', since a plain column with a gap is rounded to floats."
            )
