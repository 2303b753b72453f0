"""From labels to their places in a list of categories."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparse_linear._batch.dense import codes_of, is_missing, is_pandas
from sparse_linear._batch.labels import FLOATS, as_labels, kinds_of, refuse_rounded

MISSING, UNKNOWN = -1, -2


class Categories:
    """Labels match as the keys of a dict do, so 3 and 3.0 are one label, and 3 and "3" are two."""

    def __init__(self, categories: Any) -> None:
        if is_pandas(categories, "CategoricalDtype"):
            categories = categories.categories
        is_refused = isinstance(categories, str | bytes | Set | Mapping)
        if is_refused or not isinstance(categories, Iterable):
            raise TypeError(
                "categories must be a sequence of labels in the order of their columns, but is "
                f"{type(categories).__name__}. For a dict of columns, pass sorted(d, key=d.get)."
            )
        labels = as_labels(categories if hasattr(categories, "__len__") else [*categories])
        if labels.ndim != 1:
            raise ValueError(f"categories must be one list of labels, but has shape {labels.shape}")
        self.places: dict[Any, int] = {}
        self._kinds: set[str] = set()
        self._has_integers = False
        self._largest_floats: list[Any] = []  # of each type
        self.extend(labels)
        if "numbers" in self._kinds or "other objects" in self._kinds:
            for gap in filter(is_missing, labels):
                raise ValueError(
                    f"categories has {gap!r}. Leave it out: a missing id gives no entry."
                )
        if len(self.places) < len(labels):
            ((label, times),) = Counter(labels).most_common(1)
            raise ValueError(f"categories must be distinct, but has {label!r} {times} times")

    def __len__(self) -> int:
        return len(self.places)

    def extend(self, labels: Collection[Any]) -> None:
        self.places.update(zip(labels, itertools.count(len(self.places))))
        self._kinds |= kinds_of(labels)
        self._has_integers |= _has_integers(types := {*map(type, labels)})
        for kind in types & FLOATS:
            floats: list[Any] = [label for label in labels if type(label) is kind]
            self._largest_floats.append(max(filter(np.isfinite, floats), key=abs, default=0.0))

    def _places_of(self, data: Any, ignored: int) -> NDArray[np.int64]:
        """For each label its column, MISSING or UNKNOWN, in the shape of the data."""
        if ignored != -1 and not self._kinds <= {"numbers"}:
            raise ValueError(
                f"ignore_index={ignored} names a label, but these categories are not numbers. "
                "Leave the label out of categories, and pass unknown='ignore'."
            )
        if (codes := codes_of(data)) is not None:
            of_codes = self._look_up(as_labels(data.dtype.categories), ignored)
            return np.append(of_codes, MISSING)[codes]
        return self._look_up(as_labels(data), ignored)

    def _look_up(self, labels: NDArray[Any], ignored: int) -> NDArray[np.int64]:
        flat = labels.ravel()
        try:
            found = map(self.places.get, flat, itertools.repeat(UNKNOWN))
            places = np.fromiter(found, np.int64, len(flat))
        except TypeError as error:
            raise TypeError(
                f"a label must be hashable ({error}). For bags, see sl.multi_hot."
            ) from None
        if self._has_integers:
            refuse_rounded(flat, "id")
        if self._largest_floats and _has_integers({*map(type, flat)}):
            refuse_rounded(self._largest_floats, "category")
        if ignored != -1 and ignored in self.places:  # the default must not hide a real category
            places[places == self.places[ignored]] = MISSING
        (unknown,) = (places == UNKNOWN).nonzero()
        gaps = (is_missing(label) or label == ignored for label in flat[unknown])
        are_gaps = np.fromiter(gaps, np.bool_, len(unknown))
        places[unknown[are_gaps]] = MISSING
        self.refuse_other_kinds(kinds_of(flat[unknown[~are_gaps]]))
        return places.reshape(labels.shape)

    def refuse_other_kinds(self, kinds: set[str]) -> None:
        """Or else every label would be unknown, for ids that were read as text."""
        if self._kinds and (strange := kinds - self._kinds):
            raise TypeError(
                f"the categories are {min(self._kinds)}, but some ids are {min(strange)}. "
                "Cast one to the type of the other."
            )


def label_at(data: Any, position: int) -> object:
    return as_labels(data).ravel()[position]


def _has_integers(types: set[type]) -> bool:
    return any(issubclass(kind, int | np.integer) for kind in types)
