"""Trains a click model on string fields, streamed from a Parquet file that need not fit in memory.

Every string column is a field, and is hashed into a table of its own. With no file it first makes
one. Each batch is scored before it is learned from, so the loss shown is that on unseen rows.
It needs PyArrow.
"""

import argparse
import tempfile
from collections import deque
from pathlib import Path
from statistics import mean

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn
from tqdm import tqdm

import sparse_linear as sl

BUCKETS, WIDTH, BATCH = 2**17, 8, 2048
MADE_UP_FIELDS = {"user": 1_000_000, "advert": 20_000, "site": 500}
ROWS_IN_A_GROUP = 50_000


class ClickModel(nn.Module):
    def __init__(self, fields: list[str]) -> None:
        super().__init__()
        self.fields = fields
        self.tables = nn.ModuleList(sl.Embedding(1 + BUCKETS, WIDTH) for _ in fields)
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.01)  # so that a new label says little
        self.head = nn.Sequential(nn.Linear(len(fields) * WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch: pa.RecordBatch) -> Tensor:
        ids = sl.hash_ids(batch.select(self.fields), BUCKETS) + 1  # row 0 is for a missing label
        vectors = [table(column) for table, column in zip(self.tables, ids.T, strict=True)]
        return self.head(torch.cat(vectors, 1))[:, 0]


def make_file(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    schema = pa.schema({**dict.fromkeys(MADE_UP_FIELDS, pa.string()), "clicked": pa.bool_()})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, rows, ROWS_IN_A_GROUP):
            count = min(ROWS_IN_A_GROUP, rows - start)
            ranks = [(size ** random.random(count)).astype(int) for size in MADE_UP_FIELDS.values()]
            clicked = random.logistic(size=count) < sum(map(np.sin, ranks)) - 1.5
            labels = [pa.array(column).cast(pa.string()) for column in ranks]
            writer.write_table(pa.table([*labels, clicked], schema=schema))


def holds_strings(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return holds_strings(kind.value_type)
    return str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary")


def fields_of(file: pq.ParquetFile, label: str) -> list[str]:
    schema = file.schema_arrow
    if label not in schema.names:
        raise ValueError(f"it has no column {label!r}. Give --label one of {schema.names}.")
    left_out = [label, "__index_level_0__"]  # pandas saves an unnamed index as that
    fields = [f.name for f in schema if holds_strings(f.type) and f.name not in left_out]
    if not fields or file.metadata.num_rows == 0:
        raise ValueError("it needs some rows, and a column of strings")
    return fields


def train(path: Path, label: str) -> None:
    file = pq.ParquetFile(path, pre_buffer=False)
    model = ClickModel(fields_of(file, label))
    print("fields:", ", ".join(model.fields))
    optimizer = sl.optim.AdamW(model.parameters(), lr=0.01, updates="deferred")
    recent, most_bytes = deque(maxlen=20), 0
    with tqdm(total=file.metadata.num_rows, unit="row", unit_scale=True) as progress:
        for batch in file.iter_batches(BATCH, columns=[*model.fields, label]):
            clicked = torch.tensor(batch[label].cast(pa.float32()).to_numpy(zero_copy_only=False))
            if not ((clicked == 0) | (clicked == 1)).all():
                raise ValueError(f"every {label!r} must be 0 or 1, and none missing")
            loss = nn.functional.binary_cross_entropy_with_logits(model(batch), clicked)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            recent.append(loss.item())
            most_bytes = max(most_bytes, psutil.Process().memory_info().rss)
            progress.set_postfix(loss=f"{mean(recent):.4f}", refresh=False)
            progress.update(len(batch))
    print(f"log loss on the last batches: {mean(recent):.4f}")
    print(f"most memory: {most_bytes / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="a Parquet file")
    parser.add_argument("--label", default="clicked", help="its column of 0s and 1s")
    parser.add_argument("--rows", type=int, default=300_000, help="of the file to make, if none")
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if (path := options.file) is None:
            make_file(path := Path(folder, "clicks.parquet"), options.rows)
        try:
            train(path, options.label)
        except (OSError, ValueError, pa.ArrowException) as error:
            parser.exit(1, f"error: cannot train on {path}: {error}\n")


if __name__ == "__main__":
    main()
