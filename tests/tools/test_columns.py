"""Labels and bags as pandas, Polars, Arrow, NumPy and PyTorch store them."""

import datetime as dt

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
    "dictionaries": lambda items: pa.chunked_array(
        [pa.array(items)[part].dictionary_encode() for part in (slice(1), slice(1, 3))]
    ),
    "null in the dictionary": lambda items: pa.array(items).dictionary_encode("encode"),
    "pandas over a dictionary": lambda items: pd.Series(
        pd.arrays.ArrowExtensionArray(pa.array(items).dictionary_encode())
    ),
    "runs": lambda items: pa.RunEndEncodedArray.from_arrays([2, 3, 4], items)[1:],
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


@pytest.mark.parametrize("form", sorted(COLUMNS.keys() - {"pandas"}))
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


@pytest.mark.parametrize("form", sorted(COLUMNS.keys() - {"list", "objects"}))
def test_numbers_are_read_by_value(form):
    column = COLUMNS[form]([70, None, 30])
    assert_equal(sl.data.SparseDataset(column)[:][0], [70, np.nan, 30])


def test_views_of_strings():
    views = pa.array(["blue", *LABELS], pa.string_view())[1:]
    coded = pa.DictionaryArray.from_arrays([0, None, 2], views)
    for column in (views, coded, pa.chunked_array([coded[:1], coded[1:]])):
        assert_equal(densified(sl.one_hot(column, categories=COLOURS)), ONE_HOT)
        for lists in (
            pa.LargeListArray.from_arrays([0, 1, 2, 3], views),
            pa.ListViewArray.from_arrays([0, 1, 2], [1, 1, 1], coded),
        ):
            assert_equal(densified(sl.multi_hot(lists, categories=COLOURS)), ONE_HOT)
    assert sl.one_hot(pa.chunked_array([], coded.type), categories=COLOURS).shape == (0, 3)
    binary = pa.array([b"b", None], pa.binary_view())
    assert_equal(densified(sl.one_hot(binary, categories=[b"a", b"b"])), [[0, 1], [0, 0]])


DAYS = [dt.date(2020, 1, day) for day in (1, 2, 3)]
FORMS_OF_DAYS = {
    "dates": list,
    "arrow": pa.array,
    "date64": lambda days: pa.array(days, pa.date64()),
    "dictionary": lambda days: pa.array(days).dictionary_encode(),
    "polars": pl.Series,
    "polars times": lambda days: pl.Series(days).cast(pl.Datetime("ns")),
    "numpy": lambda days: np.array(days, "M8[D]"),
    "numpy scalars": lambda days: [*np.array(days, "M8[ns]")],
    "pandas": pd.Series,
    "timestamps": pd.to_datetime,
    "categorical": pd.Categorical,
}


@pytest.mark.parametrize("form", FORMS_OF_DAYS)
def test_a_day_is_one_label_however_it_is_stored(form):
    ids = FORMS_OF_DAYS[form]([DAYS[2], None, DAYS[1]])
    for make in FORMS_OF_DAYS.values():
        assert_equal(densified(sl.one_hot(ids, categories=make(DAYS), unknown="ignore")), ONE_HOT)
    for others in (pd.to_datetime(DAYS, utc=True), pd.PeriodIndex(DAYS, freq="D"), ["2020-01-03"]):
        with pytest.raises(TypeError, match="some ids are dates or times with no time zone"):
            sl.one_hot(ids, categories=others, unknown="ignore")


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2020-01-01", periods=3, freq="ns"),
        pd.date_range("2020-01-01", periods=3, freq="ns", tz="Asia/Tokyo"),
        pd.date_range("2020-10-25 00:30", periods=3, freq="h", tz="Europe/London"),  # 1:30 twice
        pd.to_timedelta([-1, 0, 1], unit="ns"),
        pd.to_timedelta([1, 2, 3], unit="D"),
    ],
    ids=["nanoseconds", "zone", "clocks go back", "short durations", "durations"],
)
def test_times_keep_their_zone_and_their_nanoseconds(times):
    ids = pd.Series([times[2], pd.NaT, times[1]])
    forms = (pd.Series, list, pd.Categorical, pa.array, lambda times: pl.Series(pd.Series(times)))
    for of_ids in forms:
        for of_categories in forms:
            x = sl.one_hot(of_ids(ids), categories=of_categories(times))
            assert_equal(densified(x), ONE_HOT)


@pytest.mark.parametrize("make", [pl.Series, pa.array, list])
def test_bags_of_days(make):
    x = sl.multi_hot(make([[DAYS[2]], [None], [DAYS[1]]]), categories=DAYS, unknown="ignore")
    assert_equal(densified(x), ONE_HOT)


FRAMES = {
    "nullable": lambda columns: pd.DataFrame(columns, dtype="Int64"),
    "categorical": lambda columns: pd.DataFrame({k: pd.Categorical(v) for k, v in columns.items()}),
    "pandas over arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "record batch": pa.RecordBatch.from_pydict,
}


@pytest.mark.parametrize("form", FRAMES)
def test_frames_keep_their_ids_beside_a_gap(form):
    first = 2**53
    for columns in ({"a": [first + 1, None]}, {"a": [first + 1, None], "b": [None, 5]}):
        x = sl.multi_hot(FRAMES[form](columns), categories=[first, first + 1, 5])
        assert_equal(densified(x), [[0, 1, 0], [0, 0, "b" in columns]])
    frame = FRAMES[form]({"a": [2, None], "b": [2, 1]})
    assert_equal(densified(sl.multi_hot(frame, 3)), [[0, 0, 2], [0, 1, 0]])
    assert_equal(densified(sl.cat([frame])), [[2, 2], [np.nan, 1]])


def test_a_column_of_floats_does_not_round_the_one_beside_it():
    frame = pd.DataFrame({"a": [2**53 + 1, 5], "b": [np.nan, 5]})
    x = sl.multi_hot(frame, categories=[2**53, 2**53 + 1, 5])
    assert_equal(densified(x), [[0, 1, 0], [0, 0, 2]])


@pytest.mark.parametrize(
    ("first", "floats"),
    [
        (2**53, pd.Series),
        (2**53, lambda ids: pd.Series(ids).tolist()),
        (2**24, lambda ids: pd.Series(ids, dtype="float32")),
        (2**24, lambda ids: torch.tensor(pd.Series(ids).tolist())),
    ],
)
def test_ids_that_may_have_been_rounded_are_refused(first, floats):
    with pytest.raises(ValueError, match=f"id {first} is a float.*'Int64'"):
        sl.one_hot(floats([first + 1, None]), categories=[first, first + 1], unknown="ignore")
    with pytest.raises(ValueError, match=f"category {first} is a float"):
        sl.one_hot([first], categories=floats([first + 1, 0.5]))
    exact = sl.one_hot(floats([first - 1, None]), categories=[first, first - 1])
    assert_equal(densified(exact), [[0, 1], [0, 0]])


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
    "large list view": lambda: pa.array([[1], *BAGS], pa.large_list_view(pa.int32()))[1:],
    "views out of order": lambda: pa.ListViewArray.from_arrays(
        [1, 0, 0, 0], [3, 2, 1, 0], [1, 2, 0, 2], mask=pa.array([False, True, False, False])
    ),
    "arrow arrays": lambda: [bag and pa.array(bag) for bag in BAGS],
    "categoricals": lambda: [bag and pd.Categorical(bag) for bag in PADDED],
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
    with pytest.raises(ValueError, match="some values are masked"):
        sl.SparseBatch([0, 2], [0, 1], part[0], (1, 2))


@pytest.mark.parametrize(
    "count",
    [
        lambda ids: pl.Series(ids).value_counts(sort=True),
        lambda ids: pl.Series(ids).value_counts(sort=True, normalize=True),
        lambda ids: pa.array(ids).value_counts(),
    ],
)
def test_frequencies_are_read_by_their_labels(count):
    ids, gradients = [2] * 8 + [0] * 2 + [3] * 4 + [1], []
    for frequencies in (count(ids), np.bincount(ids)):
        torch.manual_seed(0)
        head, nothing = sl.SampledLinear(1, 4), torch.zeros(1, 4).to_sparse()
        loss = head.binary_cross_entropy(
            torch.ones(1, 1), nothing, negatives=7, frequencies=frequencies
        )
        gradients.append(torch.autograd.grad(loss, head.bias))
    torch.testing.assert_close(*gradients)


def test_no_optional_package_is_imported():
    optional = "pandas polars pyarrow sklearn tqdm torch_geometric transformers dask anndata"
    code = "import sys, sparse_linear as sl; sl.multi_hot([['a'], None], categories=['a'])"
    loaded = run_python("-c", f"{code}; print(*sys.modules)").stdout.split()
    # PyTorch itself imports tqdm where it is installed.
    assert set(optional.split()) & set(loaded) <= {"tqdm"}
