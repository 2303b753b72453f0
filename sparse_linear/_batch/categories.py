"""From labels to their places in a fixed list of categories."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sparse_linear._batch.dense import codes_of, is_missing, is_pandas
from sparse_linear._batch.labels import FLOATS, as_labels, kinds_of, refuse_rounded
from sparse_linear._batch.memory import from_numpy

MISSING, UNKNOWN = -1, -2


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
        labels = as_labels(categories if hasattr(categories, "__len__") else [*categories])
        if labels.ndim != 1:
            raise ValueError(f"categories must be one list of labels, but has shape {labels.shape}")
        self.count = len(labels)
        self._places = dict(zip(labels, itertools.count()))
        self._labels, self._types, self._kinds = labels, {*map(type, labels)}, kinds_of(labels)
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
        if (codes := codes_of(data)) is not None:
            of_codes = self._look_up(as_labels(data.dtype.categories))
            return from_numpy(np.append(of_codes, MISSING)[codes])
        places = from_numpy(self._look_up(as_labels(data)))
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
        if _has_integers(self._types):
            refuse_rounded(flat, "id")
        if self._types & FLOATS and _has_integers({*map(type, flat)}):
            refuse_rounded(self._labels, "category")
        (unknown,) = (places == UNKNOWN).nonzero()
        are_gaps = np.fromiter(map(is_missing, flat[unknown]), np.bool_, len(unknown))
        places[unknown[are_gaps]] = MISSING
        # Or else unknown="ignore" would make every row empty, for ids read as text.
        strange = kinds_of(flat[unknown[~are_gaps]]) - self._kinds
        if strange and self._kinds:
            raise TypeError(
                f"the categories are {min(self._kinds)}, but some ids are {min(strange)}. "
                "Cast one to the type of the other."
            )
        return places.reshape(labels.shape)


def label_at(data: Any, position: int) -> object:
    return as_labels(data).ravel()[position]


def _refuse_gaps(labels: NDArray[Any]) -> None:
    for label in filter(is_missing, labels):
        raise ValueError(f"categories has {label!r}. Leave it out: a missing id gives no entry.")


def _has_integers(types: set[type]) -> bool:
    return any(issubclass(kind, int | np.integer) for kind in types)
