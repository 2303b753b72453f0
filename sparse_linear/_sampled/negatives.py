"""Draws the classes that stand in for all of them, in time that does not depend on their number."""

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparse_linear._batch.dense import as_tensor, is_column, is_pandas
from sparse_linear._core.private import outside_transforms, version_of
from sparse_linear._sampled.frequencies import checked_frequencies


class Draw(NamedTuple):
    classes: Tensor  # distinct and ascending
    weights: Tensor  # how often each was drawn, over how often it was expected to be


class _Table(NamedTuple):
    source: "weakref.ref[Any] | None"
    version: int | None
    labels: object  # the index of a Series, which can be replaced but not changed
    frequencies: Tensor  # a copy, in float64
    places: Tensor  # of each class in the source
    chances: Tensor
    bounds: Tensor  # class `c` is drawn by the numbers from `bounds[c - 1]` up to `bounds[c]`


# By the id of the caller's array, since making one takes a pass over all the classes.
_tables: dict[int, _Table] = {}


def draw(count: int, classes: int, table: _Table | None) -> Draw:
    """On the CPU. One class comes from each of `count` equally likely stretches of the classes.

    Each class is expected as often as under independent draws, but its count varies far less.
    """
    options: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    points = (torch.arange(count, **options) + torch.rand(count, **options)) / count
    if table is None:
        drawn, times = _counted((points * classes).long(), classes)
        return Draw(drawn, times * (classes / count))
    drawn, times = _counted(torch.searchsorted(table.bounds, points, right=True), classes)
    source = None if table.source is None else table.source()
    if source is not None and not torch.equal(
        _read_at(source, table.places[drawn]), table.frequencies[drawn]
    ):
        del _tables[id(source)]  # NumPy can change an array with no trace
        return draw(count, classes, table_of(source, classes))
    return Draw(drawn, times / (count * table.chances[drawn]))


def _counted(ascending: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Rounding may take the last point to the very end."""
    drawn, times = ascending.clamp_(max=classes - 1).unique_consecutive(return_counts=True)
    return drawn, times.double()


def table_of(frequencies: Any, classes: int) -> _Table:
    key = id(frequencies)
    version = version_of(frequencies) if isinstance(frequencies, Tensor) else None
    labels = frequencies.index if is_pandas(frequencies, "Series") else None
    known = _tables.get(key)
    if (
        known
        and (known.version, len(known.bounds)) == (version, classes)
        and known.labels is labels
    ):
        return known
    with outside_transforms():
        copy, places = checked_frequencies(frequencies, classes)
        chances = copy / copy.max()  # so that the sum cannot overflow
        chances /= chances.sum()
        table = _Table(None, version, labels, copy, places, chances, chances.cumsum(0))
    if isinstance(frequencies, Tensor | np.ndarray) or is_column(frequencies):
        source = weakref.ref(frequencies, lambda _: _tables.pop(key, None))
        table = _tables[key] = table._replace(source=source)
    return table


def _read_at(frequencies: Any, places: Tensor) -> Tensor:
    given = as_tensor(frequencies, "frequencies").detach()
    return given[places.to(given.device)].to("cpu", torch.float64)
