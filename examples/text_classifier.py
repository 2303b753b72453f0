"""Trains a vocabulary -> hidden -> labels MLP on sparse text, and times it beside nn.Linear.

With no arguments it learns which package of Python's standard library a passage of code is from.
In your own file, counts are weighted by tf-idf, and any other values are used as they are. A LIBSVM
row may have several labels, and is then right if the best class is one of them. A row with no label
is left out.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch
from sklearn.feature_extraction.text import TfidfTransformer
from torch import Tensor, nn
from tqdm import tqdm

import sparse_linear as sl

# isort: split
import text_data
from data_files import DataError

DENSE_STEPS = 8
MOST_DENSE_ELEMENTS = 2**28


@dataclass
class Run:
    name: str
    seconds: list[float]  # of each step
    losses: list[float]


def train(
    model: nn.Sequential,
    optimizer: torch.optim.Optimizer,
    batches: list[np.ndarray],
    fetch: Callable[[np.ndarray], tuple[sp.csr_array | Tensor, Tensor]],
) -> Run:
    torch.manual_seed(1)  # so that both models drop the same units
    run = Run(type(model[0]).__name__, [], [])
    progress = tqdm(batches, desc=run.name, unit="step")
    for rows in progress:
        start = time.perf_counter()
        x, labels = fetch(rows)
        loss = nn.functional.cross_entropy(model(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if len(run.losses) == len(batches) - 1:
            model.eval()  # this also brings deferred rows up to date, so it is timed
        run.losses.append(loss.item())
        run.seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{run.losses[-1]:.3f}", refresh=False)
    return run


@torch.no_grad()
def accuracy(model: nn.Module, fetch: Callable, rows: np.ndarray) -> float:
    """The share of the rows whose best class is their label, or one of their labels."""
    right = 0
    for x, labels in map(fetch, np.array_split(rows, len(rows) // 256 + 1)):
        best = model(x).argmax(1)
        hits = best == labels if labels.dim() == 1 else labels.gather(1, best[:, None])
        right += int(hits.count_nonzero())
    return right / len(rows)


def plot(runs: list[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for run in runs:
        axes.plot(np.cumsum(run.seconds), run.losses, label=run.name)
    axes.set(xlabel="seconds of training", ylabel="loss", xscale="log")
    axes.legend()
    figure.savefig(path)


def tf_idf(corpus: text_data.Corpus) -> sp.csr_array:
    """Weights counts, and leaves any other values as they are."""
    if not corpus.has_counts:
        return sp.csr_array(corpus.counts, dtype=np.float32)
    weighting = TfidfTransformer(sublinear_tf=True).fit(corpus.counts[corpus.train])
    return sp.csr_array(weighting.transform(corpus.counts), dtype=np.float32)


def new_model(features: int, hidden: int, classes: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        sl.SparseLinear(features, hidden),  # was nn.Linear
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(hidden, classes),
    )


def shuffled_batches(rows: np.ndarray, batch_size: int, epochs: int) -> list[np.ndarray]:
    shuffle, cuts = np.random.default_rng(0).permutation, range(batch_size, len(rows), batch_size)
    return [batch for _ in range(epochs) for batch in np.split(shuffle(rows), cuts)]


def compare(corpus: text_data.Corpus, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    x = tf_idf(corpus)
    features, classes = x.shape[1], corpus.classes
    print(f"{x.shape[0]:,} rows, {features:,} features, {classes} labels, on {options.device}")
    print("values:", "counts, weighted by tf-idf" if corpus.has_counts else "used as they are")

    def fetch(rows: np.ndarray) -> tuple[sp.csr_array, Tensor]:
        return x[rows], corpus.targets(rows, options.device)

    def fetch_dense(rows: np.ndarray) -> tuple[Tensor, Tensor]:
        batch, targets = fetch(rows)
        return torch.as_tensor(batch.toarray(), device=options.device), targets

    model = new_model(features, options.hidden, classes, options.dropout).to(options.device)
    dense_model = nn.Sequential(model[0].to_linear(), *copy.deepcopy(model[1:]))
    batches = shuffled_batches(corpus.train, options.batch_size, options.epochs)

    optimizer = sl.optim.AdamW(model.parameters(), options.lr, updates="deferred")  # was torch's
    ours = train(model, optimizer, batches, fetch)
    print(f"held-out accuracy: {accuracy(model, fetch, corpus.test):.3f}")
    print(f"training speed: {options.epochs * len(corpus.train) / sum(ours.seconds):,.0f} rows/s")
    print(f"a step with SparseLinear: {statistics.mean(ours.seconds) * 1e3:.1f} ms")
    if len(batches[0]) * features > MOST_DENSE_ELEMENTS:
        print("a step with nn.Linear: not run, as one dense batch would take over 1 GB")
        if options.plot:
            plot([ours], options.plot)
        return

    optimizer = torch.optim.AdamW(dense_model.parameters(), options.lr, fused=True)
    batches = batches if options.plot else batches[:DENSE_STEPS]
    dense = train(dense_model, optimizer, batches, fetch_dense)
    print(f"a step with nn.Linear: {statistics.median(dense.seconds) * 1e3:.1f} ms")
    if options.plot:
        print(
            f"nn.Linear's held-out accuracy: {accuracy(dense_model, fetch_dense, corpus.test):.3f}"
        )
        print(f"largest gap in loss: {np.abs(np.subtract(ours.losses, dense.losses)).max():.1e}")
        print(
            f"whole run: {sum(ours.seconds):.2f} s, and {sum(dense.seconds):.2f} s with nn.Linear"
        )
        plot([ours, dense], options.plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a LIBSVM file, a SciPy .npz, or a folder with x.npz and y.npy")
    add("--labels", type=Path, help="an .npy with one label for each row of an .npz")
    add("--split", type=Path, help="an .npz of `train` and `test` rows (default: hold out a fifth)")
    add("--plot", type=Path, help="train nn.Linear in full too, and save both loss curves as a PNG")
    add("--hidden", type=int, default=128)
    add("--dropout", type=float, default=0.2)
    add("--lr", type=float, default=3e-3)
    add("--batch-size", type=int, default=128)
    add("--epochs", type=int, help="default: 2, or as many as make 150 steps")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if any(n is not None and n < 1 for n in (options.hidden, options.batch_size, options.epochs)):
        parser.error("--hidden, --batch-size and --epochs must be at least 1")
    if options.plot and (options.plot.suffix != ".png" or not options.plot.parent.is_dir()):
        parser.error("--plot must name a .png file in a folder that exists")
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
    compare(corpus, options)


if __name__ == "__main__":
    main()
