"""From a vector of frequencies, or counts that name their classes, to a number for each class."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparse_linear._batch.columnar import is_columnar
from sparse_linear._batch.dense import as_numbers, as_tensor, is_pandas
from sparse_linear._batch.memory import from_numpy

_ADD_ONE = (
    "A class that is never drawn is never trained as a negative, so add 1 to counts that may be "
    "zero, as in np.bincount(ids, minlength=out_features) + 1."
)
_BY_ID = "Count the class ids, or pass a plain array in the order of the classes."


def checked_frequencies(frequencies: Any, classes: int) -> tuple[Tensor, Tensor]:
    """A float64 copy in the order of the classes, and where each class is in `frequencies`."""
    labels, numbers = _labels_and_numbers(frequencies)
    given = as_tensor(numbers, "frequencies", "Pass one positive number for each class.")
    if given.is_complex() or given.layout != torch.strided:
        raise TypeError(
            f"frequencies must be real numbers in a dense array, but are {given.dtype}, "
            f"{given.layout}"
        )
    places = torch.arange(classes, device="cpu") if labels is None else _places(labels, classes)
    if given.shape != (classes,):
        raise ValueError(
            f"frequencies must have shape ({classes},), with one for each class, but have shape "
            f"{tuple(given.shape)}"
        )
    copy = given.detach().to("cpu", torch.float64)[places]
    if not (is_valid := (copy > 0) & copy.isfinite()).all():
        first = int((~is_valid).nonzero()[0])
        raise ValueError(
            f"frequencies must be positive and finite, but that of class {first} is "
            f"{copy[first].item()}. {_ADD_ONE}"
        )
    return copy, places


def _labels_and_numbers(frequencies: Any) -> tuple[Any, Any]:
    """The labels are None for a plain vector."""
    if is_pandas(frequencies, "Series"):
        index = frequencies.index  # a frame's value_counts has a MultiIndex of one level
        return index.get_level_values(0) if index.nlevels == 1 else index, frequencies
    if isinstance(frequencies, Mapping):
        return [*frequencies], [*frequencies.values()]
    if [*getattr(frequencies, "columns", ())][1:] in (["count"], ["proportion"]):  # as in Polars
        return frequencies[frequencies.columns[0]], frequencies[frequencies.columns[1]]
    if is_columnar(frequencies) and hasattr(frequencies, "field"):  # Arrow's value_counts
        return frequencies.field("values"), frequencies.field("counts")
    return None, frequencies


def _places(labels: Any, classes: int) -> Tensor:
    ids = as_numbers(labels, "the labels of frequencies", _BY_ID)
    if ids.ndim != 1 or ids.dtype == bool:
        raise TypeError(
            f"the labels of frequencies must be class ids, but are {ids.dtype} of shape "
            f"{ids.shape}. {_BY_ID}"
        )
    # Ids become floats in a column that has a gap.
    if (is_bad := (ids < 0) | (ids >= classes) | (ids != ids.round())).any():
        raise IndexError(
            f"frequencies has the label {ids[is_bad][0]}, but there are {classes} classes, so each "
            f"must be an integer in [0, {classes}). {_BY_ID}"
        )
    times = np.bincount(ids.astype(np.int64), minlength=classes)
    if times.max() > 1:
        raise ValueError(f"frequencies has class {times.argmax()} more than once. {_BY_ID}")
    if times.min() == 0:
        raise ValueError(f"frequencies has no entry for class {times.argmin()}. {_ADD_ONE}")
    return from_numpy(ids.argsort())
