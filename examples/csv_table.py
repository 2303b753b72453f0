"""Reads a delimited text file into numeric and text columns, or says why it cannot."""

import csv
import io
import re
import sys
import unicodedata
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd
from data_files import DataError, reading

SEPARATOR = "[,;\t|]"
MISSING = ["", "?", "-", "na", "n/a", "#n/a", "nan", "null"]
NUMBER_LIKE = "[-+($€£ \u2212]*[0-9][0-9.,' \u202f]*[-%)$€£ ]*"
GROUPED = r"[-+]?[1-9]\d{0,2}(?:[.,]\d{3})+"  # thousands, or three decimals
TOTAL = r"(?:grand |sub-? ?)?(?:totals?|sum):?"
LAYOUT_ADVICE = "Delete any title above the header, or name the --separator."


def read_table(
    path: Path,
    has_header: bool = True,
    separator: str | None = None,
    decimal: str | None = None,
    ids: Collection[str] = (),
) -> pd.DataFrame:
    """The result's index holds line numbers. The columns that `ids` names stay text."""
    with reading(path, "a table"):
        text = path.read_text(encoding="utf-8-sig")
    text = unicodedata.normalize("NFC", text).replace("\u00a0", " ")  # what looks alike is alike
    separator = "\t" if separator == r"\t" else separator  # as a shell passes it
    cells = _without_titles_or_totals(_cells(text, separator, path), path)
    if has_header:
        names, cells = cells.iloc[0], cells.iloc[1:]
        if names.str.fullmatch(NUMBER_LIKE).any() or names[names != ""].duplicated().any():
            raise DataError(
                f"line {names.name} of {path} has numbers or repeats, not names. Delete it if it "
                "is a title, or try --no-header."
            )
        cells = cells.set_axis(names.tolist(), axis=1)
        if "" in cells:
            print("skipping the columns that have no name", file=sys.stderr)
            cells = cells.drop(columns="")
    # Where semicolons separate, a point may well mark thousands.
    is_point_plain = not re.search(";.*\n.*;", text) or decimal == "."
    table = cells.apply(lambda column: column.mask(column.str.lower().isin(MISSING)))
    for name in table:  # as numbers, 007 would be 7, and long ids would be rounded together
        if name.casefold() in map(str.casefold, ids):
            table[name] = table[name].replace(r"^(\d+)\.0$", r"\1", regex=True)
            _report_letter_case(table[name])
        else:
            table[name] = _typed(table[name], decimal, is_point_plain)
    if _ends_in_sums(table.select_dtypes("number")):
        print(f"skipping line {table.index[-1]}, the total of those above", file=sys.stderr)
        return table.iloc[:-1]
    return table


def _cells(text: str, separator: str | None, path: Path) -> pd.DataFrame:
    if "\0" in text:
        raise DataError(f"{path} is not UTF-8 text. Save it again as CSV in UTF-8.")
    if not (first := re.search(re.escape(separator) if separator else SEPARATOR, text)):
        raise DataError(f"{path} needs two or more columns, split by commas, semicolons or tabs")
    titles = text[: first.start()].split("\n")[:-1]
    try:
        cells = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            engine="python",
            header=None,
            skiprows=len(titles),
            dtype=object,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (ValueError, csv.Error) as error:
        raise DataError(f"cannot read {path} as a table: {error}. {LAYOUT_ADVICE}") from error
    cells.index += len(titles) + 1
    for line, title in enumerate(titles, 1):
        if title.strip():
            print(f"skipping line {line}, a title: {title}", file=sys.stderr)

    widths = cells.notna().sum(axis=1)
    cells = cells.fillna("").apply(lambda column: column.str.strip()).rename(columns=str)
    cells = cells[(cells != "").any(axis=1)]
    if cells.empty:
        raise DataError(f"{path} has only empty cells")
    for line, width in widths[cells.index][lambda found: found < cells.shape[1]].items():
        if not re.fullmatch(TOTAL, cells.loc[line, "0"].lower()):
            raise DataError(
                f"line {line} of {path} has {width} cells, but line {len(titles) + 1} has "
                f"{cells.shape[1]}. Mend that line. {LAYOUT_ADVICE}"
            )
    # A decimal comma can split every row as evenly as the real separator does.
    if separator is None and cells.sum(axis=1).str.contains("[;\t|]").all():
        raise DataError(f"every line of {path} has two kinds of separator. Name the --separator.")
    return cells


def _without_titles_or_totals(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    """A spreadsheet pads these with empty cells to the table's width."""
    filled = cells != ""
    is_title = (filled.sum(axis=1) == 1).cummin() & (filled.any().sum() > 2)
    labels = pd.Series(
        cells.to_numpy()[range(len(cells)), filled.to_numpy().argmax(1)], cells.index
    )
    is_total = labels.str.lower().str.fullmatch(TOTAL) & (~is_title).cumsum().gt(1)
    is_last = is_total[::-1].cummin()[::-1]
    for line, label in labels[is_total & ~is_last].items():
        raise DataError(
            f"line {line} of {path} looks like a total. Delete it, or rename {label!r}."
        )
    for line, label in labels[is_title | is_last].items():
        kind = "title" if is_title[line] else "total"
        print(f"skipping line {line}, a {kind}: {label}", file=sys.stderr)
    if is_title.all():
        raise DataError(f"no line of {path} fills two cells")
    return cells[~(is_title | is_last)]


def _ends_in_sums(numbers: pd.DataFrame) -> bool:
    """A total may have no label, or one in another language."""
    if len(numbers) < 4 or (last := numbers.iloc[-1].dropna()).empty or not last.all():
        return False
    return np.allclose(numbers.iloc[:-1][last.index].sum(), last, rtol=1e-4)


def _typed(cells: pd.Series, decimal: str | None, is_point_plain: bool) -> pd.Series:
    present = cells.dropna()
    marked = present[present.str.contains("[.,]")]
    has_commas = marked.str.contains(",").any()
    is_numeric = present.str.fullmatch(NUMBER_LIKE).mean() > 0.8
    is_unclear = len(marked) and marked.str.fullmatch(GROUPED).all()
    if is_numeric and is_unclear and decimal is None and (has_commas or not is_point_plain):
        raise DataError(
            f"column {cells.name!r} looks numeric, but line {marked.index[0]} has "
            f"{marked.iloc[0]!r}, which may be thousands. Name the --decimal mark."
        )
    spelled = present
    if decimal is not None:
        thousands = "," if decimal == "." else "."
        grouped = rf"[-+]?[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+(?:[{decimal}]\d*)?"
        spelled = present.mask(present.str.fullmatch(grouped), present.str.replace(thousands, ""))
    if decimal == "," or (decimal is None and marked.str.contains(",[^.]*$").all()):
        spelled = spelled.str.replace(".", "?").str.replace(",", ".")
    numbers = pd.to_numeric(spelled, errors="coerce").replace([np.inf, -np.inf], np.nan)
    if numbers.notna().all():
        return numbers.reindex(cells.index)
    if is_numeric:
        line = numbers.isna().idxmax()
        raise DataError(
            f"column {cells.name!r} looks numeric, but line {line} has {present[line]!r}. "
            "Write plain numbers, such as 1234.5, name the --decimal mark, or list the column "
            "under --categories."
        )
    _report_letter_case(cells)
    return cells


def _report_letter_case(cells: pd.Series) -> None:
    distinct = cells.dropna().drop_duplicates()
    for line, cell in distinct[distinct.str.casefold().duplicated()].head(1).items():
        print(
            f"column {cells.name!r} has categories that differ only in letter case, such as "
            f"{cell!r} on line {line}. They are kept apart.",
            file=sys.stderr,
        )
