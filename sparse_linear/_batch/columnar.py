"""Columns of Arrow and Polars, read without a loop in Python. Neither library is imported here."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_from(library: str, data: object, *class_names: str) -> bool:
    module = sys.modules.get(library)
    return module is not None and isinstance(data, tuple(getattr(module, n) for n in class_names))


def is_arrow(data: object) -> bool:
    return is_from("pyarrow", data, "Array", "ChunkedArray")


def is_polars(data: object) -> bool:
    return is_from("polars", data, "Series")


def is_columnar(data: object) -> bool:
    return is_arrow(data) or is_polars(data)


def out_of_pandas(data: Any) -> Any:
    """The Arrow column that a pandas one wraps, if it does."""
    is_wrapped = is_from("pandas", getattr(data, "dtype", None), "ArrowDtype")
    return sys.modules["pyarrow"].array(data) if is_wrapped else data


def columns_of(data: Any) -> list[tuple[Any, Any]]:
    """The names and columns of a frame. Read whole, its ids could be rounded to floats."""
    if is_from("pandas", data, "DataFrame"):
        return [*data.items()]
    if is_from("polars", data, "DataFrame"):
        return [(column.name, column) for column in data.get_columns()]
    if is_from("pyarrow", data, "Table", "RecordBatch"):
        return [*zip(data.schema.names, data.columns, strict=True)]
    return []


def _chunks(column: Any) -> list[Any]:
    """Arrow cannot join the chunks of every type."""
    if not hasattr(column, "chunks"):
        return [column]
    return column.chunks or [sys.modules["pyarrow"].nulls(0, column.type)]


def lists_in(data: Any) -> tuple[NDArray[Any], Any] | None:
    """For a column of lists: their lengths, with 0 for a null, and a column of their items."""
    data = out_of_pandas(data)
    if is_arrow(data) and hasattr(data.type, "value_field"):
        chunks = _chunks(data)
        items = sys.modules["pyarrow"].chunked_array([chunk.flatten() for chunk in chunks])
        return np.concatenate([*map(_lengths, chunks)]), items
    if is_polars(data) and hasattr(data.dtype, "inner"):
        data = data.arr.to_list() if hasattr(data.dtype, "size") else data
        lengths = data.list.len().fill_null(0)
        return lengths.to_numpy(), data.filter(lengths > 0).explode(empty_as_null=False)
    return None


def _lengths(lists: Any) -> NDArray[Any]:
    if hasattr(lists, "sizes"):  # a list view, whose `value_lengths` PyArrow 16 lacks
        return np.where(np.asarray(lists.is_null()), 0, lists.sizes.to_numpy())
    return np.asarray(lists.value_lengths().fill_null(0))


def has_time_zone(column: Any) -> bool:
    """If so, `items_and_gaps` gives its times in UTC."""
    if is_polars(column):
        return getattr(column.dtype, "time_zone", None) is not None
    return getattr(getattr(column.type, "value_type", column.type), "tz", None) is not None


def items_and_gaps(column: Any) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    """NumPy would make integers into floats to hold a null."""
    if is_polars(column):
        gaps, present = column.is_null().to_numpy(), column.drop_nulls().to_numpy()
    else:
        parts = [*map(_gaps_and_present, _chunks(column))]
        gaps, present = (
            parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        )
    if len(present) == 0:
        return np.zeros(len(gaps), np.int64), gaps
    if len(present) == len(gaps):
        return present, None
    items = np.zeros((len(gaps), *present.shape[1:]), present.dtype)
    items[~gaps] = present
    return items, np.broadcast_to(gaps.reshape(-1, *[1] * (items.ndim - 1)), items.shape)


def _gaps_and_present(chunk: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Arrow can neither filter nor take from views of strings, so NumPy does both."""
    if hasattr(chunk, "dictionary"):
        return _decoded(*_gaps_and_present(chunk.indices), chunk.dictionary)
    if hasattr(chunk, "run_ends"):
        runs = np.searchsorted(chunk.run_ends, np.arange(len(chunk)) + chunk.offset, "right")
        return _decoded(np.zeros(len(chunk), np.bool_), runs, chunk.values)
    gaps, types = np.asarray(chunk.is_null()), sys.modules["pyarrow"].types
    if chunk.null_count and (types.is_string_view(chunk.type) or types.is_binary_view(chunk.type)):
        return gaps, np.asarray(chunk)[~gaps]
    return gaps, np.asarray(chunk.drop_null() if chunk.null_count else chunk)


def _decoded(
    gaps: NDArray[Any], codes: NDArray[Any], dictionary: Any
) -> tuple[NDArray[Any], NDArray[Any]]:
    """There is a code for each place that is no gap. The dictionary may hold nulls too."""
    is_null, labels = _gaps_and_present(dictionary)
    gaps[~gaps] = is_null[codes]
    return gaps, labels[(~is_null).cumsum()[codes[~is_null[codes]]] - 1]
