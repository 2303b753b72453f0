"""The one-hot and sequence examples, and the reading of users' tables."""

import re

import numpy as np
import pandas as pd
import pytest
from support import assert_equal, run_python

TABLE = "shop,price,sales\na,1.5,10\nb,,20\n,3.25,30\n"


def number_after(label, printed):
    return float(re.search(rf"{label} (\S+)", printed)[1])


def test_sequence_model_learns():
    assert number_after("accuracy:", run_python("examples/sequence_model.py").stdout) > 0.9


def test_regression_learns_in_little_memory():
    printed = run_python("examples/one_hot_regression.py", "--epochs=1", "--device=cpu").stdout
    assert "114,171 rows, 838 features" in printed
    assert number_after("R2:", printed) > 0.9
    assert number_after("grew by", printed) < 100


def test_unseen_categories_get_no_entry(script):
    table = pd.DataFrame({"shop": ["a", "b", "new", None]})
    x = script("one_hot_regression").encode(table, table.iloc[:2])
    assert_equal(x.to_dense(), [[1, 0], [0, 1], [0, 0], [0, 0]])


@pytest.mark.parametrize(
    "content",
    [
        TABLE.encode(),
        (TABLE + "Total,4.75,60\n").encode(),
        TABLE.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        TABLE.replace(",", ";").replace(".", ",").encode(),
        TABLE.replace(",", "\t").encode("utf-16"),
        ("Sales by shop\n" + TABLE.replace(",,", ",?,").replace(",", ", ")).encode(),
    ],
)
def test_ordinary_files(script, tmp_path, content):
    (tmp_path / "table.csv").write_bytes(content)
    table = script("csv_table").read_table(tmp_path / "table.csv")
    assert table["shop"].fillna("gap").tolist() == ["a", "b", "gap"]
    np.testing.assert_array_equal(table[["price", "sales"]], [[1.5, 10], [np.nan, 20], [3.25, 30]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "two or more columns"),
        (TABLE + "c,1\n", "line 5 .* has 2 cells, but most have 3"),
        (TABLE.partition("\n")[2], "--no-header"),
        ("a;b\n1;1,234\n2;5\n", "'b' looks numeric, but line 2 has '1,234'"),
    ],
)
def test_bad_files_name_the_cause(script, tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(script("data_files").DataError, match=message):
        script("csv_table").read_table(tmp_path / "table.csv")
