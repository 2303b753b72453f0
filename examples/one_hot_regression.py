"""Regression on a table with an id column, whose one-hot matrix is never made dense.

With no arguments it makes up a table of 114,171 rows. In a file, columns of text are categories and
the rest are numbers.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import torch
from csv_table import read_table
from data_files import DataError
from torch import nn

import sparse_linear as sl


def made_up_table(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    shop, day = random.integers(829, size=rows), random.integers(7, size=rows)
    price, advertising = random.normal(size=(2, rows))
    sales = random.normal(size=829)[shop] + (day > 4) - price + np.abs(advertising)
    categories = {"shop": pd.Categorical(shop), "day": pd.Categorical(day)}
    numbers = {
        "price": price,
        "advertising": advertising,
        "importance": random.uniform(0.5, 2, rows),
    }
    return pd.DataFrame(categories | numbers | {"sales": sales + random.normal(0, 0.1, rows)})


def encode(table: pd.DataFrame, training: pd.DataFrame) -> sl.SparseBatch:
    """One-hot categories beside standardized numbers, both as learned from the training rows."""
    parts = []
    for name, seen in training.items():
        if pd.api.types.is_numeric_dtype(seen):
            scaled = ((table[name] - seen.mean()) / (seen.std() or 1)).fillna(0)
            parts.append(scaled.to_frame().astype("float32"))
        else:
            known = pd.Index(seen.dropna().unique().tolist())
            parts.append(sl.one_hot(known.get_indexer(table[name]), len(known)))  # -1 if unseen
    return sl.cat(parts, dim=1)


def fit(table: pd.DataFrame, target: str, importance: str | None, epochs: int, device: str) -> None:
    torch.manual_seed(0)
    table = table.sample(frac=1, random_state=0)
    weights = (table.pop(importance) if importance else pd.Series(1, table.index)).astype("float32")
    y = table.pop(target)
    cut = len(table) * 4 // 5
    y = ((y - y.iloc[:cut].mean()) / (y.iloc[:cut].std() or 1)).astype("float32")
    dataset = sl.data.SparseDataset(encode(table, table.iloc[:cut]), y, weights)
    training = torch.utils.data.Subset(dataset, range(cut))
    features = dataset[0][0].shape[-1]
    print(f"{len(table):,} rows, {features:,} features")

    model = nn.Sequential(sl.SparseLinear(features, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
    optimizer = sl.optim.AdamW(model.parameters(), lr=5e-3)
    memory = [psutil.Process().memory_info().rss]
    for _ in range(epochs):
        for batch in sl.data.SparseLoader(training, batch_size=256, shuffle=True):
            x, wanted, weight = (part.to(device) for part in batch)
            optimizer.zero_grad()
            (weight * (model(x)[:, 0] - wanted) ** 2).mean().backward()
            optimizer.step()
        memory.append(psutil.Process().memory_info().rss)

    x, wanted, _ = (part.to(device) for part in dataset[cut:])
    with torch.no_grad():
        error = (model(x)[:, 0] - wanted).square().mean()
    print(f"held-out R2: {1 - error / wanted.var(correction=0):.3f}")
    growth, dense = (max(memory) - memory[0]) / 1e6, len(table) * features * 4 / 1e6
    print(f"memory grew by {growth:.0f} MB in training; the dense input would be {dense:.0f} MB")


def from_csv(options: argparse.Namespace) -> pd.DataFrame:
    table = read_table(
        options.csv, not options.no_header, options.separator, options.decimal, options.categories
    )
    needed = [options.target, *filter(None, [options.importance])]
    for name in {*needed, *options.categories} - set(table):
        alike = [column for column in table if column.casefold() == name.casefold()]
        if len(alike) == 1:
            table = table.rename(columns={alike[0]: name})
    for name in [*needed, *options.categories]:
        if name not in table:
            raise DataError(f"there is no column {name!r} among {list(table)}. See --target.")
        if name in needed and not pd.api.types.is_numeric_dtype(table[name]):
            raise DataError(
                f"column {name!r} must be numbers, but has {table[name].dropna().iloc[0]!r}"
            )
    complete = table.dropna(subset=needed).astype(dict.fromkeys(options.categories, "category"))
    if len(complete) < len(table):
        print(f"left out {len(table) - len(complete):,} rows that lack {' or '.join(needed)}")
    if len(complete) < 10 or len(table.columns) == len(needed):
        raise DataError("the table needs ten rows with a target, and a column to predict it from")
    if options.importance and (complete[options.importance] < 0).any():
        raise DataError(f"column {options.importance!r} has negative weights")
    return complete


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--csv", type=Path, help="your own table")
    add("--target", default="target", help="its column to predict")
    add("--importance", help="its column of row weights")
    add("--categories", nargs="*", default=[], help="its numeric columns that are really ids")
    add("--no-header", action="store_true", help="call its columns 0, 1, 2, ...")
    add("--separator", help="the character between its cells, if that is unclear")
    add(
        "--decimal", choices=[".", ","], metavar="MARK", help="its decimal mark, if that is unclear"
    )
    add("--epochs", type=int, default=3)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.csv is None:
        return fit(made_up_table(114_171), "sales", "importance", options.epochs, options.device)
    try:
        table = from_csv(options)
    except DataError as error:
        parser.exit(1, f"error: {error}\n")
    return fit(table, options.target, options.importance, options.epochs, options.device)


if __name__ == "__main__":
    main()
