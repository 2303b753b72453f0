"""The one-hot and sequence examples, and the reading of users' tables."""

import argparse
import re

import numpy as np
import pandas as pd
import pytest
from support import assert_equal, run_python

TABLE = "shop,price,sales\na,1.5,10\nb,,20\n,3.25,30\n"
EUROPEAN = TABLE.replace(",", ";").replace(".", ",")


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


@pytest.fixture
def read(script, tmp_path):
    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return script("csv_table").read_table(path, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE + "Total,4.75,60\n",
        TABLE + ",,\nGRAND TOTAL:,60\n",
        TABLE + "Summe,4.75,60\n",
        TABLE + ",,60\n",
        TABLE.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        TABLE.replace("\n", "\r"),
        TABLE.replace("\n", ",\n"),
        EUROPEAN,
        "\nSales by shop;;\n;;\n" + EUROPEAN,
        TABLE.replace(",", "\t"),
        TABLE.replace("1.5", '"1,5"').replace("3.25", '"3,25"'),
        "Sales by shop\n\n" + TABLE.replace(",,", ",?,").replace(",", ", "),
    ],
)
def test_ordinary_files(read, content):
    table = read(content)
    assert list(table) == ["shop", "price", "sales"]
    assert table["shop"].fillna("gap").tolist() == ["a", "b", "gap"]
    np.testing.assert_array_equal(table[["price", "sales"]], [[1.5, 10], [np.nan, 20], [3.25, 30]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "two or more columns"),
        (",,\n", "only empty cells"),
        (TABLE + "c,1\n", "line 5 .* has 2 cells, but line 1 has 3"),
        (TABLE + "c,1,2,3\n", "line 5, saw 4"),
        (TABLE + "Subtotal,4.75,60\nc,1,2\n", "line 5 .* looks like a total"),
        (TABLE.partition("\n")[2], "--no-header"),
        ("Sales, by shop\n" + TABLE, "title"),
        ("Sales, by shop\n" + EUROPEAN, "title"),
        ("a;b\n1;1,234\n2;5\n", "'b' looks numeric, but line 2 has '1,234'.*--decimal"),
        ("a;b\n1,5;1.234\n2;5\n", "'b' looks numeric, but line 2 has '1.234'.*--decimal"),
        ('a,b\n1,2.5\n2,"1,234.5"\n', "line 3 has '1,234.5'"),
        ("a;b\n1;2,5\n2;1.234,5\n", "line 3 has '1.234,5'"),
        ("a;b, net\nx;1,5\ny;2,5\n", "two kinds of separator.*--separator"),
        (TABLE.replace(",", "|"), "--separator"),
        (TABLE.encode("utf-16"), "UTF-8"),
        (TABLE.encode("utf-16-le"), "UTF-8"),
        (TABLE.replace("a,", "é,").encode("cp1252"), "UTF-8"),
    ],
)
def test_bad_files_name_the_cause(script, read, content, message):
    with pytest.raises(script("data_files").DataError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "options", "numbers"),
    [
        ("a;b\nx;1.234\ny;5\n", {"decimal": "."}, [1.234, 5]),
        ("a;b\nx;1.234\ny;2.000,5\n", {"decimal": ","}, [1234, 2000.5]),
        ("a;b\nx;1,234\ny;2,000.5\n", {"decimal": "."}, [1234, 2000.5]),
        ("shops|sales\nx|1\ny|2\n", {"separator": "|"}, [1, 2]),
        ("Sales, net\na;b, net\nx;1,5\ny;2,5\n", {"separator": ";"}, [1.5, 2.5]),
        ("x\t1,5\ny\t2,5\n", {"separator": r"\t", "has_header": False}, [1.5, 2.5]),
    ],
)
def test_flags_settle_what_is_unclear(read, content, options, numbers):
    assert read(content, **options).iloc[:, 1].tolist() == numbers


def test_ids_keep_their_spelling(read):
    ids = ["9007199254740993", "9007199254740992", "007", "7", "1.1", "1.10"]
    table = read("Shop,sales\n" + "".join(f"{id},1\n" for id in [*ids, "?"]), ids=["shop"])
    assert table["Shop"].fillna("gap").tolist() == [*ids, "gap"]


def test_categories_that_look_alike_are_one(read):
    table = read("town,shop\nSão Paulo,7\nSa\u0303o\u00a0Paulo,7.0\n", ids=["shop"])
    assert table.to_dict("list") == {"town": ["São Paulo"] * 2, "shop": ["7"] * 2}


def test_letter_case(script, tmp_path, capsys):
    path = tmp_path / "table.csv"
    path.write_text("SHOP,Target\n" + "a,1\nA,2\n" * 5)
    unset = dict.fromkeys(["no_header", "separator", "decimal", "importance"])
    options = argparse.Namespace(csv=path, target="target", categories=["shop"], **unset)
    table = script("one_hot_regression").from_csv(options)
    assert table.to_dict("list") == {"shop": ["a", "A"] * 5, "target": [1, 2] * 5}
    assert "differ only in letter case, such as 'A' on line 3" in capsys.readouterr().err


def test_libsvm_text_must_be_utf8(script, tmp_path):
    (tmp_path / "x.txt").write_text("1 1:0.5\n", encoding="utf-16")
    with pytest.raises(script("data_files").DataError, match="save it as UTF-8"):
        script("data_files").read_matrix(tmp_path / "x.txt")


def test_the_click_model_learns_and_names_what_a_file_lacks(script, tmp_path, monkeypatch, capsys):
    example = script("click_model")
    example.make_file(path := tmp_path / "clicks.parquet", 100_000)
    example.train(path, "clicked")
    assert float(capsys.readouterr().out.split("batches: ")[1].split()[0]) < 0.53
    for label, message in (("Clicked", "no column 'Clicked'"), ("site", "must be 0 or 1")):
        monkeypatch.setattr("sys.argv", ["", str(path), f"--label={label}"])
        with pytest.raises(SystemExit):
            example.main()
        assert message in capsys.readouterr().err


def test_the_click_models_fields_are_the_columns_of_strings(script, tmp_path):
    example = script("click_model")
    columns = {"text": ["a"], "bytes": [b"a"], "category": pd.Categorical(["a"])}
    others = {"list": [["a"]], "struct": [{"a": "b"}], "number": [1], "clicked": ["1"]}
    pd.DataFrame(columns | others, index=["row"]).to_parquet(path := tmp_path / "clicks.parquet")
    assert example.fields_of(example.pq.ParquetFile(path), "clicked") == list(columns)
