"""Vocabulary: ids for labels, which are kept with a model."""

import datetime as dt
import json
import numbers
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from typing_extensions import Self

from sparse_linear._batch.bags import as_bags
from sparse_linear._batch.categories import MISSING, UNKNOWN, Categories, label_at
from sparse_linear._batch.dense import is_missing
from sparse_linear._batch.hashing import buckets_of, bytes_of, encoded_keys, holds_bags, ids_like
from sparse_linear._batch.label_keys import Keys, keys_of
from sparse_linear._batch.labels import FineTime, as_labels, kinds_of, refuse_rounded
from sparse_linear._core.native import HAS_KERNELS, cpu_module

_FORMAT = 1


class Vocabulary(nn.Module):
    """Gives each label an id that never changes. As a submodule, it is in the model's state dict.

    It is also accepted as `categories=` by `one_hot` and `multi_hot`.

    Args:
        labels: strings, bytes, numbers or times, in any form that `one_hot` or `multi_hot` takes.
            They are numbered in the order in which they first come, and gaps are passed over.
        unknown_buckets: how many ids, from 0, are for other labels, which are spread over them by
            their hash. With none, such a label is an error.

    Example:
        >>> colours = sl.Vocabulary(["red", "green", "red"], unknown_buckets=1)
        >>> colours(["green", "mauve"]), len(colours)
        (tensor([2, 0]), 3)
    """

    def __init__(self, labels: Any, *, unknown_buckets: int = 0) -> None:
        super().__init__()
        self._start(unknown_buckets)
        self.extend(labels)

    def _start(self, unknown_buckets: int) -> None:
        if not 0 <= operator.index(unknown_buckets) < 2**31:
            raise ValueError(f"unknown_buckets must be from 0 to 2^31 - 1, not {unknown_buckets}")
        self.unknown_buckets, self._known = int(unknown_buckets), Categories([])
        # While all labels are strings, or all are integers, whole columns are looked up natively.
        self._index = cpu_module.LabelIndex() if HAS_KERNELS else None
        self._indexed_kind: type | None = None

    def __len__(self) -> int:
        return self.unknown_buckets + len(self._known)

    @property
    def labels(self) -> list[Any]:
        """A new list, in which the label with id `i` is at `i - unknown_buckets`."""
        return list(self._known.places)

    def extend(self, labels: Any) -> Self:
        """Gives the next ids to those of `labels` that are new, and returns this vocabulary."""
        labels = list(labels) if isinstance(labels, Iterator) else labels
        if isinstance(labels, str | bytes):
            raise TypeError(f"expected a list of labels, but got the one label {labels!r}")
        items = as_bags(labels).items if holds_bags(labels) else labels
        distinct = dict.fromkeys(as_labels(items).flat)
        new = [x for x in distinct if x not in self._known.places and not is_missing(x)]
        if "other objects" in (kinds := kinds_of(new)) or "numbers" in kinds:
            refuse_rounded(new, "label")
            new = [*map(_plain, new)]
        self._known.refuse_other_kinds(kinds)
        self._append(new)
        return self

    def _append(self, labels: list[Any]) -> None:
        if labels and self._index is not None:
            keys = keys_of(labels)
            if keys is not None and self._indexed_kind in (None, keys.kind):
                self._index.add(torch.from_numpy(keys.words))
                self._indexed_kind = keys.kind
            else:
                self._index = self._indexed_kind = None
        self._known.extend(labels)

    def forward(self, labels: Any) -> Tensor:
        """The int64 ids of `labels`, in their shape. Bags of uneven lengths give a nested tensor.

        A missing label gives -1, which `one_hot` and `multi_hot` pass over.
        """
        return ids_like(labels, self._checked_ids)

    def _checked_ids(self, labels: Any) -> NDArray[np.int64]:
        ids = self._places_of(labels)
        if not self.unknown_buckets and ids.size and ids.item(ids.argmin()) == UNKNOWN:
            raise ValueError(
                f"{label_at(labels, int(ids.argmin()))!r} is not among this vocabulary's "
                f"{len(self):,} labels. Add it with extend(), or make the vocabulary with "
                "unknown_buckets=1 or more."
            )
        return ids

    def _places_of(self, labels: Any, ignored: int = -1) -> NDArray[np.int64]:
        """As `Categories._places_of`, after the buckets."""
        count = self.unknown_buckets
        keys = keys_of(labels) if self._indexed_kind is not None and ignored == -1 else None
        if keys is None or keys.kind is not self._indexed_kind:
            places = self._known._places_of(labels, ignored)
            if count:
                places += count * (places >= 0)
                others = encoded_keys(as_labels(labels)[places == UNKNOWN], _bytes_of_any)
                places[places == UNKNOWN] = buckets_of(others, count)
            return places

        assert self._index is not None
        places = np.empty(len(keys.words), np.int64)
        has_all = self._index.find(torch.from_numpy(keys.words), count, torch.from_numpy(places))
        if keys.gaps is not None:
            places[keys.gaps.ravel()] = MISSING
        if not has_all:
            (unknown,) = (places == UNKNOWN).nonzero()
            others = Keys(keys.words[unknown], None, unknown.shape, keys.kind)
            is_padding = (others.words == (-1, 1)).all(1)
            buckets = buckets_of(others, count) if count else UNKNOWN
            places[unknown] = np.where(is_padding, MISSING, buckets)
        return places.reshape(keys.shape)

    def get_extra_state(self) -> Tensor:
        """JSON in a tensor, which every format of checkpoint can hold."""
        saved = {"format": _FORMAT, "unknown_buckets": self.unknown_buckets, "labels": self.labels}
        text = json.dumps(saved, default=_tagged)
        return torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        saved = json.loads(state.numpy(force=True).tobytes(), object_hook=_untagged)
        if saved["format"] > _FORMAT:
            raise ValueError("a later release saved this vocabulary. Upgrade sparse_linear.")
        self._start(saved["unknown_buckets"])
        self._append(saved["labels"])

    def __getstate__(self) -> dict[str, Any]:
        rest = {k: v for k, v in vars(self).items() if k not in ("_known", "_index")}
        return rest | {"_saved": self.get_extra_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.set_extra_state(vars(self).pop("_saved"))

    def extra_repr(self) -> str:
        return f"{len(self._known):,} labels, unknown_buckets={self.unknown_buckets}"


def _plain(label: Any) -> object:
    """Equal numbers become one Python object."""
    if isinstance(label, numbers.Integral | np.bool_):
        return int(label)
    if isinstance(label, float | np.floating):
        return int(label) if float(label).is_integer() else float(label)
    if isinstance(label, str | bytes | dt.datetime | dt.timedelta | FineTime):
        return label
    raise TypeError(
        f"a vocabulary's labels must be strings, bytes, numbers or times, but one is {label!r}"
    )


def _bytes_of_any(label: object) -> bytes:
    label = _plain(label)
    fits = isinstance(label, str | bytes) or (isinstance(label, int) and -(2**63) <= label < 2**64)
    return bytes_of(label) if fits else json.dumps(label, default=_tagged).encode()


def _tagged(label: Any) -> dict[str, Any]:
    if isinstance(label, bytes):
        return {"bytes": label.hex()}
    if isinstance(label, dt.datetime):
        return {"time": label.isoformat()}
    if isinstance(label, dt.timedelta):
        return {"duration": [label.days, label.seconds, label.microseconds]}
    return {"fine": [label.coarse, label.nanoseconds]}


def _untagged(saved: dict[str, Any]) -> Any:
    match saved:
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"time": text}:
            return dt.datetime.fromisoformat(text)
        case {"duration": parts}:
            return dt.timedelta(*parts)
        case {"fine": parts}:
            return FineTime(*parts)
    return saved
