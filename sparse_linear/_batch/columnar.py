"""Columns of Arrow and Polars, read without a loop in Python. Neither library is imported here."""

import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Lists(NamedTuple):
    lengths: NDArray[Any]  # 0 for a null
    items: Any  # a column


def _is_arrow(data: object) -> bool:
    arrow = sys.modules.get("pyarrow")
    return arrow is not None and isinstance(data, arrow.Array | arrow.ChunkedArray)


def _is_polars(data: object) -> bool:
    polars = sys.modules.get("polars")
    return polars is not None and isinstance(data, polars.Series)


def is_columnar(data: object) -> bool:
    return _is_arrow(data) or _is_polars(data)


def _in_one_chunk(column: Any) -> Any:
    return column.combine_chunks() if hasattr(column, "chunks") else column


def lists_in(data: Any) -> Lists | None:
    """None unless this is a column of lists."""
    if hasattr(getattr(data, "dtype", None), "pyarrow_dtype"):  # pandas over Arrow
        data = sys.modules["pyarrow"].array(data)
    if _is_arrow(data) and hasattr(data.type, "value_field"):
        data = _in_one_chunk(data)
        return Lists(data.value_lengths().fill_null(0).to_numpy(), data.flatten())
    if _is_polars(data) and hasattr(data.dtype, "inner"):
        data = data.arr.to_list() if hasattr(data.dtype, "size") else data
        lengths = data.list.len().fill_null(0)
        return Lists(lengths.to_numpy(), data.filter(lengths > 0).explode(empty_as_null=False))
    return None


def items_and_gaps(column: Any) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    """NumPy would make integers into floats to hold a null."""
    if _is_polars(column):
        gaps, present = column.is_null().to_numpy(), column.drop_nulls().to_numpy()
    else:
        column = _in_one_chunk(column)
        column = column.dictionary_decode() if hasattr(column, "dictionary") else column
        gaps, present = (
            part.to_numpy(zero_copy_only=False) for part in (column.is_null(), column.drop_null())
        )
    if len(present) == 0:
        return np.zeros(len(gaps), np.int64), gaps
    if len(present) == len(gaps):
        return present, None
    items = np.zeros((len(gaps), *present.shape[1:]), present.dtype)
    items[~gaps] = present
    return items, np.broadcast_to(gaps.reshape(-1, *[1] * (items.ndim - 1)), items.shape)
