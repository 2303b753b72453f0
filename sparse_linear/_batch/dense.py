"""Dense data from arrays, columns and lists, as tensors. pandas is never imported here."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sparse_linear._batch.columnar import is_columnar, items_and_gaps
from sparse_linear._batch.memory import from_numpy

_ENCODE_LABELS = "Make labels into numbers first, as with pandas' astype('category')."


def is_pandas(data: object, *class_names: str) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, tuple(getattr(pandas, n) for n in class_names))


def is_column(data: object) -> bool:
    extensions = getattr(getattr(sys.modules.get("pandas"), "api", None), "extensions", None)
    return is_pandas(data, "Series", "Index") or (
        extensions is not None and isinstance(data, extensions.ExtensionArray)
    )


def is_missing(item: object) -> bool:
    if isinstance(item, float | np.floating):
        return bool(item != item)
    return item is None or item is np.ma.masked or type(item).__name__ in ("NAType", "NaTType")


def without_gaps(data: Any) -> tuple[Any, NDArray[np.bool_] | None]:
    """The data with a zero for each missing integer, and where the gaps are if it may have any."""
    if is_column(data):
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


def codes_of(column: Any) -> NDArray[np.int64] | None:
    """Those of a categorical column, with -1 for missing."""
    if column.dtype.name != "category":
        return None
    return np.asarray(getattr(column, "cat", column).codes, dtype=np.int64)


def as_numbers(data: Any, name: str, advice: str = _ENCODE_LABELS) -> NDArray[Any]:
    """By position, whatever pandas' index is. Categories become codes, and other gaps NaN."""
    if is_pandas(data, "DataFrame"):
        columns = [as_numbers(column, f"column {key!r} of {name}") for key, column in data.items()]
        return np.stack(columns, axis=1) if columns else np.empty(data.shape)
    if is_column(data):
        if (codes := codes_of(data)) is not None:
            return codes
        if hasattr(data.dtype, "numpy_dtype") and data.dtype.kind in "biuf":  # a nullable type
            has_gaps = data.isna().any()
            data = (
                data.to_numpy(float, na_value=np.nan)
                if has_gaps
                else data.to_numpy(data.dtype.numpy_dtype)
            )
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
