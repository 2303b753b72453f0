"""From labels to their places in a fixed list of categories."""

import itertools
import numbers
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sparse_linear._batch.columnar import is_columnar, items_and_gaps
from sparse_linear._batch.dense import codes_of, is_column, is_missing, is_pandas
from sparse_linear._batch.memory import from_numpy

MISSING, UNKNOWN = -1, -2

_NOT_KEYS = {Tensor, type(np.ma.masked)}


class Categories:
    """Labels match as the keys of a dict do, so 3 and 3.0 are one label, and 3 and "3" are two."""

    def __init__(self, categories: Any, ignored: int) -> None:
        if is_pandas(categories, "CategoricalDtype"):
            categories = categories.categories
        if isinstance(categories, str | bytes | Set | Mapping) or not isinstance(
            categories, Iterable
        ):
            raise TypeError(
                "categories must be a sequence of labels in the order of their columns, but is "
                f"{type(categories).__name__}. For a dict of columns, pass sorted(d, key=d.get)."
            )
        labels = _as_objects(categories if hasattr(categories, "__len__") else [*categories])
        if labels.ndim != 1:
            raise ValueError(f"categories must be one list of labels, but has shape {labels.shape}")
        self.count = len(labels)
        self._places = dict(zip(labels, itertools.count()))
        self._kinds = {*map(_kind_of, {*map(type, labels)})}
        if "numbers" in self._kinds or "other objects" in self._kinds:
            _refuse_gaps(labels)
        if len(self._places) < self.count:
            ((label, times),) = Counter(labels).most_common(1)
            raise ValueError(f"categories must be distinct, but has {label!r} {times} times")
        if ignored == -1:  # the default, which must not hide a real category
            self._places.setdefault(ignored, MISSING)
        elif self._kinds <= {"numbers"}:
            self._places[ignored] = MISSING
        else:
            raise ValueError(
                f"ignore_index={ignored} names a label, but these categories are not numbers. "
                "Leave the label out of categories, and pass unknown='ignore'."
            )

    def places_of(self, data: Any) -> Tensor:
        """For each label its column, MISSING or UNKNOWN, in the shape of the data."""
        if is_column(data) and (codes := codes_of(data)) is not None:
            of_codes = self._look_up(_as_objects(data.dtype.categories))
            return from_numpy(np.append(of_codes, MISSING)[codes])
        places = from_numpy(self._look_up(_as_objects(data)))
        return places.to(data.device) if isinstance(data, Tensor) else places

    def _look_up(self, labels: NDArray[Any]) -> NDArray[np.int64]:
        flat = labels.ravel()
        try:
            found = map(self._places.get, flat, itertools.repeat(UNKNOWN))
            places = np.fromiter(found, np.int64, len(flat))
        except TypeError as error:
            raise TypeError(
                f"a label must be hashable ({error}). For bags, see sl.multi_hot."
            ) from None
        (unknown,) = (places == UNKNOWN).nonzero()
        are_gaps = np.fromiter(map(is_missing, flat[unknown]), np.bool_, len(unknown))
        places[unknown[are_gaps]] = MISSING
        # Or else unknown="ignore" would make every row empty, for ids read as text.
        strange = {*map(_kind_of, {*map(type, flat[unknown[~are_gaps]])})} - self._kinds
        if strange and self._kinds:
            raise TypeError(
                f"the categories are {min(self._kinds)}, but some ids are {min(strange)}. "
                "Cast one to the type of the other."
            )
        return places.reshape(labels.shape)


def label_at(data: Any, position: int) -> object:
    return _as_objects(data).ravel()[position]


def _refuse_gaps(labels: NDArray[Any]) -> None:
    for label in filter(is_missing, labels):
        raise ValueError(f"categories has {label!r}. Leave it out: a missing id gives no entry.")


def _kind_of(kind: type) -> str:
    if issubclass(kind, numbers.Number | np.bool_):
        return "numbers"
    if issubclass(kind, str | bytes):
        return "strings" if issubclass(kind, str) else "bytes"
    return "other objects"


def _as_objects(data: Any) -> NDArray[Any]:
    """With None for a gap that only a mask shows."""
    gaps = None
    if isinstance(data, Tensor):
        data = data.detach().cpu().tolist()
    elif is_columnar(data):
        data, gaps = items_and_gaps(data)
    elif isinstance(data, np.ma.MaskedArray):
        data, gaps = data.data, np.ma.getmaskarray(data)
    if isinstance(data, np.ndarray) and data.dtype.kind in "mM":  # finer ones would become ints
        data = data.astype(f"{data.dtype.kind}8[us]")
    objects: NDArray[Any] = np.array(data, dtype=object)
    if gaps is not None:
        objects[gaps] = None
    elif isinstance(data, list | tuple) and {*map(type, objects.flat)} & _NOT_KEYS:
        objects.flat[:] = [*map(_as_key, objects.flat)]
    return objects


def _as_key(label: object) -> object:
    if isinstance(label, Tensor):
        return label.item()
    return None if label is np.ma.masked else label
