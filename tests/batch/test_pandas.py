"""Columns and frames as ids and as parts. Apart from the rest, which run without pandas."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from support import assert_equal, densified

import sparse_linear as sl


@pytest.mark.parametrize(
    "ids",
    [
        pd.Series([2, -1, 0], index=[9, 3, 5]),
        pd.Series([2, None, 0], dtype="UInt8"),
        pd.array([2, None, 0]),
        pd.Series(pd.Categorical(["c", None, "a"], categories=["a", "b", "c"])),
        pd.Categorical([30, None, 10], categories=[10, 20, 30]),
    ],
    ids=lambda ids: type(ids).__name__,
)
def test_one_hot(ids):
    x = sl.one_hot(ids, 3)
    assert (x.nnz, x.dtype) == (2, torch.float32)
    assert_equal(densified(x), [[0, 0, 1], [0, 0, 0], [1, 0, 0]])


def test_missing_values_give_no_entry_whatever_is_ignored():
    ids = pd.Series(["a", None, "b"], dtype="category")
    assert_equal(densified(sl.one_hot(ids, 2, ignore_index=0)), [[0, 0], [0, 0], [0, 1]])


@pytest.mark.parametrize(
    "ids",
    [
        pd.Series([[2, 0, 2], None, [1]]),
        pd.DataFrame([[2, 0, 2], [None] * 3, [None, 1, None]], dtype="Int64"),
    ],
    ids=lambda ids: type(ids).__name__,
)
def test_multi_hot(ids):
    assert_equal(densified(sl.multi_hot(ids, 3)), [[1, 0, 2], [0, 0, 0], [0, 1, 0]])


@pytest.mark.parametrize(("ids", "advice"), [([2, None], "'Int64'"), (["a"], "categories=")])
def test_bad_ids(ids, advice):
    with pytest.raises(TypeError, match=advice):
        sl.one_hot(pd.Series(ids), 3)


def test_cat_takes_scipy_numpy_and_pandas():
    parts = [sp.eye_array(2), np.array([[2], [3]]), pd.DataFrame({"a": [4, 0], "b": [True, False]})]
    assert_equal(densified(sl.cat(parts, 1)), [[1, 0, 2, 4, 1], [0, 1, 3, 0, 0]])


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("encode", [sl.one_hot, sl.multi_hot])
def test_a_categorical_with_another_number_of_categories_warns(encode, count):
    column = pd.Series(pd.Categorical(["b"], categories=list("bcde")[:count]))
    with pytest.warns(UserWarning, match=f"has {count} categories.*categories=") as caught:
        encode(column, 3)
    assert caught[0].filename == __file__


def sparse_frame(values, fill):
    column = pd.arrays.SparseArray(values, fill_value=fill)
    return pd.DataFrame({"a": column, "b": pd.arrays.SparseArray([0, 5, 0])}, index=[7, 3, 5])


READERS = [lambda frame: sl.cat([frame], 1), lambda frame: sl.data.SparseDataset(frame)[:][0]]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("values", "fill"),
    [([1.0, 1.0, 2.0], 1.0), ([0, 3, 3], 3), ([True, False, True], True), ([0.0, 1.0, 2], np.nan)],
)
def test_a_sparse_column_keeps_its_fill_value(read, values, fill):
    assert_equal(densified(read(sparse_frame(values, fill))), np.c_[values, [0, 5, 0]])


@pytest.mark.parametrize("read", READERS)
def test_a_sparse_column_of_gaps_is_refused(read):
    frame = sparse_frame([np.nan, 1.0, np.nan], np.nan)
    with pytest.raises(ValueError, match=r"column 'a' .* fill value of nan.*fillna\(0\)"):
        read(frame)
    assert_equal(densified(read(frame.fillna(0))), [[0, 0], [1, 5], [0, 0]])


def test_targets_and_frequencies_of_an_output_layer():
    head, h = sl.SampledLinear(2, 3), torch.randn(2, 2)
    frame, counts = pd.DataFrame([[0, 1, 0], [1, 0, 1]]), pd.Series([5, 5, 5])
    want = head.cross_entropy(h, frame.to_numpy())
    sparse = frame.astype(pd.SparseDtype(int, 0))
    for _ in range(2):
        got = head.cross_entropy(h, sparse, negatives=3, frequencies=counts)
        torch.testing.assert_close(got, want)
