"""Labels and bags as pandas, Polars, Arrow, NumPy and PyTorch store them."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from support import assert_equal, densified, run_python

import sparse_linear as sl

COLOURS = ["blue", "green", "red"]
LABELS = ["red", None, "green"]
ONE_HOT = [[0, 0, 1], [0, 0, 0], [0, 1, 0]]
BAGS = [[2, 0, 2], None, [1], []]
MULTI_HOT = [[1, 0, 2], [0, 0, 0], [0, 1, 0], [0, 0, 0]]
PADDED = [[2, 0, 2], [None] * 3, [None, 1, None], [None] * 3]

COLUMNS = {
    "list": list,
    "objects": lambda items: np.array(items, dtype=object),
    "masked": lambda items: np.ma.array(
        [x or items[0] for x in items], mask=[not x for x in items]
    ),
    "pandas": lambda items: pd.Series(items, index=[5, 1, 3]),
    "nullable": pd.array,
    "categorical": lambda items: pd.Series(items, dtype="category"),
    "polars": pl.Series,
    "arrow": pa.array,
    "dictionary": lambda items: pa.array(items).dictionary_encode(),
    "chunks": lambda items: pa.chunked_array([items[:1], items[1:]]),
}


@pytest.mark.parametrize("form", COLUMNS)
@pytest.mark.parametrize(("ids", "categories"), [(LABELS, COLOURS), ([-1, None, 7], [30, 7, -1])])
def test_labels_light_the_columns_of_the_given_categories(form, ids, categories):
    column = COLUMNS[form](ids)
    assert_equal(densified(sl.one_hot(column, categories=categories)), ONE_HOT)
    fewer = sl.one_hot(column, 2, categories=categories[:2], unknown="ignore")
    assert_equal(densified(fewer), np.array(ONE_HOT)[:, :2])
    if ids[0] != -1:
        with pytest.raises(ValueError, match=r"id 'red' at position \[0\] is not among the 2"):
            sl.one_hot(column, categories=categories[:2])


@pytest.mark.parametrize("form", sorted(COLUMNS.keys() - {"pandas", "categorical"}))
def test_missing_numbers_give_no_entry(form):
    assert_equal(densified(sl.one_hot(COLUMNS[form]([2, None, 1]), 3)), ONE_HOT)


@pytest.mark.parametrize(
    "form", [np.array, pd.Index, pd.Series, pd.CategoricalDtype, pl.Series, pa.array, iter]
)
def test_forms_of_categories(form):
    assert_equal(densified(sl.one_hot(LABELS, categories=form(COLOURS))), ONE_HOT)


def test_polars_categoricals_go_by_label():
    for dtype in (pl.Categorical, pl.Enum(COLOURS[::-1])):
        column = pl.Series(LABELS, dtype=dtype)
        assert_equal(densified(sl.one_hot(column, categories=COLOURS)), ONE_HOT)
        with pytest.raises(TypeError, match="pass categories="):
            sl.one_hot(column, 3)


def test_other_kinds_of_label():
    days = pd.date_range("2020-01-01", periods=3)
    for ids, categories in [
        (pd.Series([days[2], pd.NaT, days[1]]), days.to_numpy()),
        (days.to_numpy()[[2, 0, 1]], days),
        (torch.tensor([9, 0, 4]), torch.tensor([0, 4, 9])),
        (list(torch.tensor([9, 0, 4])), [0, 4, 9]),
        (np.array([2**64 - 1, 5, 2**64 - 2], np.uint64), [5, 2**64 - 2, 2**64 - 1]),
    ]:
        assert_equal(densified(sl.one_hot(ids, categories=categories))[::2], ONE_HOT[::2])
    padded = sl.one_hot([9, 0, 4], categories=[0, 4, 9], ignore_index=0)
    assert_equal(densified(padded), ONE_HOT)
    assert sl.one_hot("red", categories=COLOURS).shape == (3,)


def test_unknown_numbers_can_be_ignored():
    assert_equal(densified(sl.one_hot([2, 3, 1], 3, unknown="ignore")), ONE_HOT)
    x = sl.multi_hot([[-5, 1, 9]], 2, values=[[3, 4, 5]], unknown="ignore")
    assert_equal(densified(x), [[0, 4]])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"categories": {"red", "green"}}, TypeError, "in the order of their columns"),
        ({"categories": {"red": 1, "green": 0}}, TypeError, "sorted"),
        ({"categories": "red"}, TypeError, "sequence of labels"),
        ({"categories": [COLOURS]}, ValueError, "one list"),
        ({"categories": [*COLOURS, "red"]}, ValueError, "'red' 2 times"),
        ({"categories": [*COLOURS, np.nan]}, ValueError, "has nan"),
        ({"categories": COLOURS, "num_classes": 4}, ValueError, "there are 3 categories"),
        ({"categories": COLOURS, "ignore_index": 0}, ValueError, "names a label"),
        (
            {"categories": [1, 2], "unknown": "ignore"},
            TypeError,
            "numbers, but some ids are strings",
        ),
        ({"categories": [b"red"], "unknown": "ignore"}, TypeError, "are bytes"),
    ],
)
def test_bad_categories(options, error, message):
    with pytest.raises(error, match=message):
        sl.one_hot(LABELS, **options)


def jagged(items, offsets, lengths=None):
    lengths = lengths and torch.tensor(lengths)
    return torch.nested.nested_tensor_from_jagged(
        torch.tensor(items), torch.tensor(offsets), lengths
    )


def null_over_items():
    hidden = pa.array([False, True, False, False])
    return pa.ListArray.from_arrays([0, 3, 5, 6, 6], [2, 0, 2, 1, 1, 1], mask=hidden)


LIST_COLUMNS = {
    "list": list,
    "pandas": pd.Series,
    "pandas over arrow": lambda bags: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(bags))),
    "pandas from parquet": lambda bags: pa.array(bags).to_pandas(),
    "polars": pl.Series,
    "polars slice": lambda bags: pl.Series([bags[0], *bags, bags[0]])[1:-1],
    "arrow": pa.array,
    "arrow slice": lambda bags: pa.array([bags[0], *bags, bags[0]])[1:-1],
    "chunks": lambda bags: pa.chunked_array([bags[:1], bags[1:]]),
}
OTHER_BAGS = {
    "large list": lambda: pa.array(BAGS, pa.large_list(pa.uint8())),
    "list view": lambda: pa.array(BAGS, pa.list_view(pa.int32())),
    "null over items": null_over_items,
    "fixed size list": lambda: pa.array([PADDED[0], None, *PADDED[2:]], pa.list_(pa.int64(), 3)),
    "polars array": lambda: pl.Series([PADDED[0], None, *PADDED[2:]], dtype=pl.Array(pl.UInt32, 3)),
    "polars objects": lambda: pl.Series(BAGS, dtype=pl.Object),
    "nones": lambda: PADDED,
    "nan": lambda: [BAGS[0], np.nan, *BAGS[2:]],
    "tensors": lambda: [bag and torch.tensor(bag) for bag in BAGS],
    "masked": lambda: np.ma.masked_equal([[2, 0, 2], [9] * 3, [9, 1, 9], [9] * 3], 9),
    "masked rows": lambda: list(OTHER_BAGS["masked"]()),
    "jagged": lambda: jagged([2, 0, 2, 1], [0, 3, 3, 4, 4]),
    "jagged with margins": lambda: jagged([1, 2, 0, 2, 1, 1], [1, 4, 4, 5, 5]),
    "jagged with holes": lambda: jagged([2, 0, 2, 0, 1, 0], [0, 3, 4, 6, 6], [3, 0, 1, 0]),
}


@pytest.mark.parametrize("form", LIST_COLUMNS)
def test_columns_of_bags(form):
    make = LIST_COLUMNS[form]
    assert_equal(densified(sl.multi_hot(make(BAGS), 3)), MULTI_HOT)
    words = [bag and [COLOURS[at] for at in bag] for bag in BAGS]
    values = [[1.0, 2.0, 4.0], None, [8.0], []]
    x = sl.multi_hot(make(words), categories=COLOURS, values=make(values))
    assert_equal(densified(x), [[2, 0, 5], [0, 0, 0], [0, 8, 0], [0, 0, 0]])
    assert_equal(densified(sl.multi_hot(make([[], None]), 3)), torch.zeros(2, 3))
    with pytest.raises(IndexError, match=r"id 2 at position \[0, 0\]"):
        sl.multi_hot(make(BAGS), 2)


@pytest.mark.parametrize("form", OTHER_BAGS)
def test_other_bags(form):
    assert_equal(densified(sl.multi_hot(OTHER_BAGS[form](), 3)), MULTI_HOT)
    assert_equal(densified(sl.multi_hot(OTHER_BAGS[form](), categories=range(3))), MULTI_HOT)


@pytest.mark.parametrize("bags", [[None, None], [None, []], pd.Series([None, None])])
def test_rows_that_are_all_missing_are_still_rows(bags):
    assert_equal(densified(sl.multi_hot(bags, 3)), torch.zeros(2, 3))


@pytest.mark.parametrize("make", [list, pl.Series, pa.array])
def test_bags_in_two_dimensions(make):
    x = sl.multi_hot(make([[[1], None], [[0, 0], []]]), 2)
    assert_equal(densified(x), [[[0, 1], [0, 0]], [[2, 0], [0, 0]]])
    with pytest.raises(ValueError, match="only the innermost"):
        sl.multi_hot(make([[[1], [0]], [[1]]]), 2)


def test_jagged_values_get_gradients():
    ids, values = jagged([2, 0, 1], [0, 2, 3]), torch.ones(3, requires_grad=True)
    nested = torch.nested.nested_tensor_from_jagged(values, ids.offsets())
    (sl.multi_hot(ids, 3, values=nested) @ torch.tensor([3.0, 5, 7])).sum().backward()
    assert_equal(values.grad, [7, 3, 5])


def test_a_masked_number_is_not_read():
    part = np.ma.masked_equal([[1, 9]], 9)
    assert_equal(densified(sl.cat([part], 1)), [[1, np.nan]])


def test_no_optional_package_is_imported():
    optional = "pandas polars pyarrow sklearn tqdm torch_geometric transformers dask anndata"
    code = "import sys, sparse_linear as sl; sl.multi_hot([['a'], None], categories=['a'])"
    loaded = run_python("-c", f"{code}; print(*sys.modules)").stdout.split()
    # PyTorch itself imports tqdm where it is installed.
    assert set(optional.split()) & set(loaded) <= {"tqdm"}
