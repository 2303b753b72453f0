"""Reads a delimited text file into numeric and text columns, or says why it cannot."""

import codecs
import csv
import io
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from data_files import DataError, reading

MISSING = ["", "?", "-", "na", "n/a", "#n/a", "nan", "null"]
NUMBER_LIKE = "[-+($€£ \u2212]*[0-9][0-9.,' \u00a0\u202f]*[-%)$€£ ]*"


def read_table(path: Path, has_header: bool = True) -> pd.DataFrame:
    with reading(path, "a table"):
        text = _decode(path.read_bytes())
        try:
            parsed = {mark: _records(text, mark) for mark in ",;\t|"}
        except csv.Error as error:
            raise ValueError(error) from error
    # A decimal comma can split rows as evenly as the delimiter does, but not the header.
    delimiter = max(parsed, key=lambda mark: (_agreement(parsed[mark]), mark != ","))
    records = parsed[delimiter]
    width = _usual_width(records)
    if width < 2:
        raise DataError(f"{path} needs two or more columns, split by commas, semicolons or tabs")
    while sum(map(bool, next(iter(records.values())))) == 1 and len(records) > 2 and width > 2:
        line = next(iter(records))
        print(f"skipping line {line}, a title: {records.pop(line)[0]}", file=sys.stderr)
    if len(records) > 2 and records[max(records)][0].lower() in ("total", "totals", "sum"):
        print(f"skipping line {max(records)}, a total", file=sys.stderr)
        del records[max(records)]
    for line, cells in records.items():
        if len(cells) != width:
            raise DataError(f"line {line} of {path} has {len(cells)} cells, but most have {width}")

    table = pd.DataFrame.from_dict(records, orient="index").rename(columns=str)
    if has_header:
        names, table = table.iloc[0], table.iloc[1:]
        if (
            pd.to_numeric(names, errors="coerce").notna().any()
            or names[names != ""].duplicated().any()
        ):
            raise DataError(
                f"line {names.name} of {path} has numbers or repeats, not names. Try --no-header."
            )
        table = table.set_axis(names.tolist(), axis=1).drop(columns="", errors="ignore")
    return pd.DataFrame({name: _typed(table[name], delimiter) for name in table})


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252")


def _records(text: str, delimiter: str) -> dict[int, list[str]]:
    """The cells of each line that has any, by line number."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return {line: cells for line, cells in rows if any(cells)}


def _usual_width(records: dict[int, list[str]]) -> int:
    return max(Counter(map(len, records.values())).most_common(1), default=(0,))[0]


def _agreement(records: dict[int, list[str]]) -> int:
    width = _usual_width(records)
    return sum(len(cells) == width for cells in records.values()) if width > 1 else 0


def _typed(cells: pd.Series, delimiter: str) -> pd.Series:
    cells = cells.mask(cells.str.lower().isin(MISSING))
    present = cells.dropna()
    spelled = present
    with_comma = present[present.str.contains(",")]
    is_ambiguous = with_comma.str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+").all()
    if delimiter != "," and not is_ambiguous and not present.str.contains(".", regex=False).any():
        spelled = present.str.replace(",", ".")
    numbers = pd.to_numeric(spelled, errors="coerce").replace([np.inf, -np.inf], np.nan)
    if numbers.notna().all():
        return numbers.reindex(cells.index)
    looks_numeric = present.str.fullmatch(NUMBER_LIKE)
    if looks_numeric.mean() > 0.8:
        line = numbers.isna().idxmax()
        raise DataError(
            f"column {cells.name!r} looks numeric, but line {line} has {present[line]!r}. "
            "Write plain numbers, such as 1234.5."
        )
    return cells
