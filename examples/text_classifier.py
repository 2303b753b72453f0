"""Trains a vocabulary -> hidden -> labels MLP on sparse text, and times it beside nn.Linear.

With no arguments it learns which package of Python's standard library a passage of code is from.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import text_data
import torch
from data_files import DataError
from sklearn.feature_extraction.text import TfidfTransformer
from torch import Tensor, nn
from tqdm import tqdm

import sparse_linear as sl

DENSE_STEPS = 8
MOST_DENSE_ELEMENTS = 2**28


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: list[np.ndarray],
    fetch: Callable[[np.ndarray], tuple[sp.csr_array | Tensor, Tensor]],
    name: str,
) -> list[float]:
    """Returns the seconds that each step took."""
    seconds = []
    progress = tqdm(batches, desc=name, unit="step")
    for rows in progress:
        start = time.perf_counter()
        x, labels = fetch(rows)
        loss = nn.functional.cross_entropy(model(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        seconds.append(time.perf_counter() - start)
    return seconds


def run(corpus: text_data.Corpus, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    x = (
        TfidfTransformer(sublinear_tf=True)
        .fit(corpus.counts[corpus.train])
        .transform(corpus.counts)
    )
    x = sp.csr_array(x, dtype=np.float32)
    labels = torch.as_tensor(corpus.labels, dtype=torch.int64, device=options.device)
    features, classes = x.shape[1], int(labels.max()) + 1
    print(f"{x.shape[0]:,} rows, {features:,} features, {classes} labels, on {options.device}")

    model = nn.Sequential(
        sl.SparseLinear(features, options.hidden),  # was nn.Linear
        nn.ReLU(),
        nn.Dropout(options.dropout),
        nn.Linear(options.hidden, classes),
    ).to(options.device)
    dense_model = nn.Sequential(model[0].to_linear(), *copy.deepcopy(model[1:]))

    shuffle = np.random.default_rng(0).permutation
    cuts = range(options.batch_size, len(corpus.train), options.batch_size)
    batches = [b for _ in range(options.epochs) for b in np.split(shuffle(corpus.train), cuts)]

    optimizer = torch.optim.AdamW(model.parameters(), options.lr, fused=True)
    seconds = train(model, optimizer, batches, lambda r: (x[r], labels[r]), "SparseLinear")
    with torch.no_grad():
        predicted = model.eval()(x[corpus.test]).argmax(1)
    print(f"held-out accuracy: {(predicted == labels[corpus.test]).float().mean():.3f}")
    print(f"training speed: {options.epochs * len(corpus.train) / sum(seconds):,.0f} rows/s")
    print(f"a step with SparseLinear: {statistics.median(seconds) * 1e3:.1f} ms")

    if len(batches[0]) * features > MOST_DENSE_ELEMENTS:
        print("a step with nn.Linear: not run, as one dense batch would take over 1 GB")
        return

    def fetch_dense(rows: np.ndarray) -> tuple[Tensor, Tensor]:
        return torch.as_tensor(x[rows].toarray(), device=options.device), labels[rows]

    optimizer = torch.optim.AdamW(dense_model.parameters(), options.lr, fused=True)
    seconds = train(dense_model, optimizer, batches[:DENSE_STEPS], fetch_dense, "nn.Linear")
    print(f"a step with nn.Linear: {statistics.median(seconds) * 1e3:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a LIBSVM file, a SciPy .npz, or a folder with x.npz and y.npy")
    add("--labels", type=Path, help="an .npy with one label for each row of an .npz")
    add("--split", type=Path, help="an .npz of `train` and `test` rows (default: hold out a fifth)")
    add("--hidden", type=int, default=128)
    add("--dropout", type=float, default=0.2)
    add("--lr", type=float, default=3e-3)
    add("--batch-size", type=int, default=128)
    add("--epochs", type=int, help="default: 2, or as many as make 150 steps")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if any(n is not None and n < 1 for n in (options.hidden, options.batch_size, options.epochs)):
        parser.error("--hidden, --batch-size and --epochs must be at least 1")
    if options.data is None and (options.labels or options.split):
        parser.error("--labels and --split need --data")

    try:
        if options.data is None:
            corpus = text_data.standard_library()
        else:
            corpus = text_data.from_files(options.data, options.labels, options.split)
    except DataError as error:
        parser.exit(1, f"error: {error}\n")
    if options.epochs is None:
        options.epochs = max(2, 150 // -(-len(corpus.train) // options.batch_size))
    run(corpus, options)


if __name__ == "__main__":
    main()
