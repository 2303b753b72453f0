"""Times Vocabulary beside pandas' get_indexer, and hash_ids beside pandas' hash_array."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
import torch
from harness import measure, report
from harness.measure import Task
from harness.workloads import positive

import sparse_linear as sl

OURS, PEER = "ours", "pandas"
Race = tuple[str, int, Callable[[], Any], Callable[[], Any]]  # with its number of labels


def races(size: int, count: int) -> Iterator[Race]:
    random = np.random.default_rng(0)
    integers = np.unique(random.integers(2**62, size=size))
    strings = np.array([f"user_{number % 10**14}" for number in integers.tolist()], object)
    for kind, labels in (("integers", integers), ("strings", strings)):
        for known in (labels[:1000], labels):
            words, index = sl.Vocabulary(known), pd.Index(known)
            for rows in (1, count):
                asked = random.choice(known, rows)
                if not np.array_equal(words(asked), index.get_indexer(asked)):
                    raise measure.WrongAnswerError("the vocabulary differs from pandas' index")
                name = f"`Vocabulary` of {len(known):,} {kind}"
                yield name, rows, partial(words, asked), partial(index.get_indexer, asked)
    asked = random.choice(strings, count)
    columns = {"NumPy": asked}
    if find_spec("pyarrow") and find_spec("polars"):
        import polars
        import pyarrow

        columns |= {"Arrow": pyarrow.array(asked), "Polars": polars.Series(asked.tolist())}
    for form, column in columns.items():
        ours = partial(sl.hash_ids, column, 2**20)
        if ours()[:9].tolist() != [int(sl.hash_ids(s.encode(), 2**20)) for s in asked[:9]]:
            raise measure.WrongAnswerError(f"the hashes from {form} are not those of their bytes")
        peer = partial(pd.util.hash_array, asked, categorize=False)
        yield f"`hash_ids` of strings from {form}", count, ours, peer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=positive, default=1_000_000, help="of the large vocabulary")
    parser.add_argument("--labels", type=positive, default=100_000, help="in a column")
    options = report.parse(parser)
    results = []
    lines = [["", "Labels", "Ours, ms", "Millions a second", "pandas' time / ours"]]
    for name, count, ours, peer in races(options.size, options.labels):
        report.progress(name)
        tasks = {OURS: Task(lambda call: call(), lambda _, call=ours: call)}
        tasks[PEER] = Task(lambda call: call(), lambda _, call=peer: call)
        rounds = measure.race_by_round(tasks, [None], options.seconds / 5, torch.device("cpu"))
        results.append({"name": name, "labels": count} | (times := report.timings(rounds, OURS)))
        speed = f"{(seconds := times[OURS]['seconds']) * 1e3:.3f}", f"{count / seconds / 1e6:.1f}"
        lines.append([name, f"{count:,}", *speed, report.ratio_cell(times[PEER])])
    report.print_table(lines)
    report.save({"lookups": results}, options)
