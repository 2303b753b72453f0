"""pandas' sparse frames, whose own `to_coo` may take any fill value for zero."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from sparse_linear._batch.dense import as_numbers, is_missing, is_pandas


def is_sparse_frame(data: Any) -> bool:
    return is_pandas(data, "DataFrame") and data.shape[1] > 0 and hasattr(data, "sparse")


def matrix_of(frame: Any, name: str) -> "sp.csc_array[Any]":
    columns = [_entries(column.array, f"column {key!r} of {name}") for key, column in frame.items()]
    rows, values = map(np.concatenate, zip(*columns, strict=True))
    offsets = np.cumsum([0, *(len(rows) for rows, _ in columns)])
    return sp.csc_array((values, rows, offsets), shape=frame.shape)


def _entries(column: Any, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    if is_missing(column.fill_value):
        if column.npoints < len(column):
            raise ValueError(
                f"{name} is sparse with a fill value of {column.fill_value}, so most of it is "
                "missing and not zero. If zero is meant, pass frame.fillna(0)."
            )
    elif column.fill_value == 0:
        return column.sp_index.indices, as_numbers(column.sp_values, name)
    dense = as_numbers(np.asarray(column), name)
    return dense.nonzero()[0], dense[dense != 0]
