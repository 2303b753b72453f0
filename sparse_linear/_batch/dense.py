"""Dense data from arrays, columns and lists, as tensors. pandas is never imported here."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sparse_linear._batch.columnar import (
    columns_of,
    is_columnar,
    is_from,
    items_and_gaps,
    out_of_pandas,
)
from sparse_linear._batch.memory import from_numpy

_ENCODE_LABELS = "Make labels into numbers first, or into columns with sl.one_hot(categories=)."


def is_pandas(data: object, *class_names: str) -> bool:
    return is_from("pandas", data, *class_names)


def is_column(data: object) -> bool:
    is_extension = is_from("pandas.api.extensions", data, "ExtensionArray")
    return is_extension or is_pandas(data, "Series", "Index")


def is_missing(item: object) -> bool:
    if isinstance(item, float | np.floating):
        return bool(item != item)
    return item is None or item is np.ma.masked or type(item).__name__ in ("NAType", "NaTType")


def without_gaps(data: Any, name: str) -> tuple[Any, NDArray[np.bool_] | None]:
    """The data with a zero for each missing integer, and where the gaps are if it may have any."""
    data = out_of_pandas(data)
    if (codes := codes_of(data)) is not None:
        return _integers_of(data.dtype.categories, name)[codes], codes < 0
    if is_column(data) and data.dtype != object:
        return data.fillna(0) if data.dtype.kind in "iu" else data, np.asarray(data.isna())
    if is_columnar(data):
        return items_and_gaps(data)
    if isinstance(data, np.ma.MaskedArray):
        return data.filled(0), np.ma.getmaskarray(data)
    if isinstance(data, list | tuple) and any(item is np.ma.masked for item in data):
        data = [None if item is np.ma.masked else item for item in data]
    if (array := np.asarray(data)).dtype != object:
        return array, None
    gaps = np.fromiter(map(is_missing, array.flat), np.bool_, array.size).reshape(array.shape)
    return np.where(gaps, 0, array).tolist(), gaps


def codes_of(data: Any) -> NDArray[np.int64] | None:
    """Those of a pandas categorical, with -1 for missing."""
    if not is_column(data) or data.dtype.name != "category":
        return None
    return np.asarray(getattr(data, "cat", data).codes, dtype=np.int64)


def _integers_of(categories: Any, name: str) -> NDArray[Any]:
    """The value of each code, and last a zero for the code of a gap."""
    integers = categories.infer_objects() if len(categories) else np.empty(0, np.int64)
    if integers.dtype.kind not in "iu":
        raise TypeError(
            f"the categories of {name}, such as {categories[0]!r}, are not integers, and their "
            "codes depend on which of them this data has. Encode it with sl.one_hot(column, "
            "categories=[...]), or pass column.cat.codes if its categories are fixed."
        )
    return np.pad(np.asarray(integers, getattr(integers.dtype, "numpy_dtype", None)), (0, 1))


def as_numbers(data: Any, name: str, advice: str = _ENCODE_LABELS) -> NDArray[Any]:
    """By position, whatever pandas' index is. Integer categories go by value, and gaps are NaN."""
    if columns := columns_of(data):
        return np.column_stack([as_numbers(c, f"column {key!r} of {name}") for key, c in columns])
    if is_columnar(out_of_pandas(data)) or codes_of(data) is not None:
        data, gaps = without_gaps(data, name)
        data = data if gaps is None else np.ma.array(data, mask=gaps)
    if is_column(data) and hasattr(data.dtype, "numpy_dtype") and data.dtype.kind in "biuf":
        if data.isna().any():  # the type is one of pandas' nullable ones
            data = data.to_numpy(float, na_value=np.nan)
        else:
            data = data.to_numpy(data.dtype.numpy_dtype)
    elif isinstance(data, np.ma.MaskedArray) and data.dtype.kind in "biuf" and data.mask.any():
        data = np.where(data.mask, np.nan, data.data)
    array = np.asarray(data)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must be real numbers, but is {getattr(data, 'dtype', array.dtype)}. {advice}"
        )
    # NumPy reads an int of 2^63 or more as `ulonglong`, which PyTorch knows only as uint64.
    return array.view(np.uint64) if array.dtype.char == "Q" and array.dtype.isnative else array


def as_tensor(data: Any, name: str, advice: str = _ENCODE_LABELS) -> Tensor:
    return data if isinstance(data, Tensor) else from_numpy(as_numbers(data, name, advice))
