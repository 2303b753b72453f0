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
        pd.Series(pd.Categorical(["c", None, "a"], categories=["a", "b", "c"])).cat.codes,
        pd.Categorical([2, None, 0], categories=[2, 0]),
    ],
    ids=lambda ids: type(ids).__name__,
)
def test_one_hot(ids):
    x = sl.one_hot(ids, 3)
    assert (x.nnz, x.dtype) == (2, torch.float32)
    assert_equal(densified(x), [[0, 0, 1], [0, 0, 0], [1, 0, 0]])


def test_missing_values_give_no_entry_whatever_is_ignored():
    ids = pd.Series([0, None, 1], dtype="category")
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


READERS_OF_A_COLUMN = {
    "one_hot": lambda column: sl.one_hot(column, 100),
    "multi_hot": lambda column: sl.multi_hot(column, 100),
    "frame of ids": lambda column: sl.multi_hot(column.to_frame(), 100),
    "cat": lambda column: sl.cat([column.to_frame()]),
    "dataset": sl.data.SparseDataset,
    "targets": lambda column: sl.SampledLinear(2, 100).cross_entropy(torch.ones(2, 2), column),
}


@pytest.mark.parametrize("reader", READERS_OF_A_COLUMN)
@pytest.mark.parametrize("labels", [["red", "blue"], ["7", "3"], [0.5, 1.5], [1, "a"]], ids=str)
def test_codes_never_stand_for_labels(reader, labels):
    column = pd.Series(labels, dtype="category")
    with pytest.raises(TypeError, match=r"categories=.*\.cat\.codes"):
        READERS_OF_A_COLUMN[reader](column)
    READERS_OF_A_COLUMN[reader](column.cat.codes)


@pytest.mark.parametrize("kind", [int, "uint8", "Int64", object])
def test_class_ids_in_a_categorical_go_by_value(kind):
    ids = [70, 30, 90]
    column = pd.Series(pd.Categorical(ids, categories=pd.Index([90, 70, 30], dtype=kind)))
    head, h = sl.SampledLinear(2, 100), torch.randn(3, 2)
    for form in (column, column.array, pd.Index(column)):
        assert_equal(head.cross_entropy(h, form), head.cross_entropy(h, torch.tensor(ids)))
        assert sl.data.SparseDataset(form)[:][0].tolist() == ids
        assert sl.one_hot(form, 100).indices.tolist() == ids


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
