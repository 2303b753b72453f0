"""The rows of one call: their weights, their split and their batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils import check_array

from sparse_linear._batch.dense import is_missing
from sparse_linear._batch.frames import is_sparse_frame
from sparse_linear.sklearn._network import Array

_ELEMENTS_IN_A_BLOCK = 1 << 21


@dataclass(frozen=True, eq=False)
class Samples:
    """Some rows of the caller's arrays, which are not copied."""

    x: Any  # CSR
    y: Any
    weights: Array
    rows: Array

    @staticmethod
    def of(x: Any, y: Any, sample_weight: Any) -> "Samples":
        """A row of weight zero is left out, as if it had not been given."""
        weights = _checked_weights(sample_weight, x.shape[0])
        return Samples(x if sp.issparse(x) else sp.csr_array(x), y, weights, weights.nonzero()[0])

    def largest_value(self) -> float:
        return max(float(self.x.data.max(initial=0)), -float(self.x.data.min(initial=0)))

    def row_norm(self) -> float:
        """The root mean square of the rows' norms."""
        unit = self.largest_value() or 1.0  # so that no square overflows
        squares = (np.square(self.x.data / unit), self.x.indices, self.x.indptr)
        sums = sp.csr_array(squares, shape=self.x.shape) @ np.ones(self.x.shape[1], self.x.dtype)
        return unit * math.sqrt(np.average(sums[self.rows], weights=self.weights[self.rows]))

    def features_present(self) -> Array:
        is_used = np.zeros(self.x.shape[0], bool)
        is_used[self.rows] = True
        entries = np.repeat(is_used, np.diff(self.x.indptr)) & (self.x.data[: self.x.nnz] != 0)
        is_present = np.zeros(self.x.shape[1], bool)
        is_present[self.x.indices[: self.x.nnz][entries]] = True
        return is_present

    def split(self, fraction: float, seed: int, *, by_class: bool) -> tuple["Samples", "Samples"]:
        """Rows to train on and rows to hold out. Every class keeps a row to train on."""
        order = np.random.default_rng(seed).permutation(self.rows)
        groups = self.y[order] if by_class else np.zeros(len(order), np.int8)
        by_group = np.argsort(groups, kind="stable")
        spare = order[by_group][1:][np.diff(groups[by_group]) == 0]
        count = min(math.ceil(round(fraction * len(order), 6)), len(spare))
        if count < 2:
            raise ValueError(
                f"early_stopping needs 2 validation rows, but would get {count} of {len(order)} "
                "samples. Raise validation_fraction, or turn early_stopping off."
            )
        # Even steps through the sorted classes give each its share.
        held = np.sort(spare[(2 * np.arange(count) + 1) * len(spare) // (2 * count)])
        return replace(self, rows=np.setdiff1d(self.rows, held)), replace(self, rows=held)


def slices(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def blocks(count: int, width: int) -> Iterator[slice]:
    """Runs of rows for which a dense array of this width stays small."""
    return slices(count, max(_ELEMENTS_IN_A_BLOCK // width, 1))


def refuse_hidden_values(data: Any, name: str) -> None:
    """scikit-learn drops a mask, and from pandas 3 it takes any fill value for zero."""
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise ValueError(f"{name} has masked values. Fill them, or drop their rows.")
    if is_sparse_frame(data):
        for fill in (dtype.fill_value for dtype in data.dtypes):
            if is_missing(fill) or fill != 0:
                raise ValueError(
                    f"{name} is a sparse frame whose fill value is {fill}, but it must be 0. Pass "
                    f"{name}.sparse.to_dense(), or {name}.fillna(0) if zero is meant."
                )


def _checked_weights(sample_weight: Any, count: int) -> Array:
    if sample_weight is None:
        return np.ones(count)
    refuse_hidden_values(sample_weight, "sample_weight")
    if np.isscalar(sample_weight):
        sample_weight = np.full(count, sample_weight)
    weights: Array = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (count,):
        raise ValueError(f"sample_weight must have shape {(count,)}, but has {weights.shape}")
    if weights.min() < 0:
        raise ValueError(
            f"sample_weight must not be negative, but is {weights.min()} in row {weights.argmin()}"
        )
    if weights.max() == 0:
        raise ValueError("every sample_weight is zero, so there is nothing to learn from")
    if weights.max() > np.finfo(np.float64).max / count:
        raise ValueError("the sum of sample_weight may overflow. Scale it down.")
    return weights
