"""Times two epochs of text_classifier.py's model beside nn.Linear and hand-written sparse layers.

All start from the same weights, see the same batches and drop the same units. Each is charged for
slicing its batches from one SciPy matrix, and for converting them. Those other than ours use
torch.optim.AdamW, fused unless their name says otherwise. Ours is charged its final flush.
"""

import argparse
import copy
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import measure, report, workloads
from peers.layers import CONTENDERS, OURS, Contender, can_run
from torch import Tensor

import sparse_linear as sl

# isort: split
import text_classifier
import text_data

HIDDEN, BATCH, EPOCHS, DROPOUT, RATE = 128, 128, 2, 0.2, 3e-3
WITH_TORCH, UNFUSED = f"{OURS}, torch.optim", ", not fused"
PEERS = (
    WITH_TORCH,
    WITH_TORCH + UNFUSED,
    "EmbeddingBag",
    "sparse.mm",
    "nn.Linear",
    f"nn.Linear{UNFUSED}",
)
LOSS_TOLERANCE = 1e-2


def kind_of(name: str) -> type[Contender]:
    return CONTENDERS[name.partition(",")[0]]


class Training:
    """Trains a contender from the common start, and keeps what it learned."""

    def __init__(self, corpus: text_data.Corpus, device: torch.device) -> None:
        torch.manual_seed(0)
        self.x, self.held_out = workloads.canonical(text_classifier.tf_idf(corpus)), corpus.test
        self.targets, classes = partial(corpus.targets, device=device), corpus.classes
        self.start = text_classifier.new_model(self.x.shape[1], HIDDEN, classes, DROPOUT).to(device)
        self.batches = text_classifier.shuffled_batches(corpus.train, BATCH, EPOCHS)
        self.losses: dict[str, list[float]] = {}
        self.accuracies: dict[str, float] = {}

    def seconds_of(self, name: str) -> float:
        model = copy.deepcopy(self.start)
        if name == OURS:
            optimizer = sl.optim.AdamW(model.parameters(), RATE, updates="deferred")
        else:
            model[0] = kind_of(name)(model[0].weight.detach(), model[0].bias.detach())
            optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=UNFUSED not in name)

        def fetch(rows: np.ndarray) -> tuple[Any, Tensor]:
            x, layer = self.x[rows], model[0]
            return layer.convert(x) if isinstance(layer, Contender) else x, self.targets(rows)

        run = text_classifier.train(model, optimizer, self.batches, fetch)
        self.losses[name] = run.losses
        self.accuracies[name] = text_classifier.accuracy(model, fetch, self.held_out)
        return sum(run.seconds)

    def gap_in_loss(self, name: str) -> float:
        return float(np.abs(np.subtract(self.losses[name], self.losses[OURS])).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="as for text_classifier.py (default: Python's standard library)")
    add("--peers", nargs="+", choices=PEERS, default=PEERS)
    add("--rounds", type=workloads.positive, default=3)
    options = report.parse(parser)
    corpus = workloads.corpus(options.data)
    training, features = Training(corpus, options.device), corpus.counts.shape[1]
    peers = [n for n in options.peers if can_run(kind_of(n), BATCH, features, options.device)]
    timers = {name: partial(training.seconds_of, name) for name in (OURS, *peers)}
    results = report.timings(measure.in_turns(timers, options.rounds), OURS)

    lines = [["", "seconds", report.RATIO_HEADING, "held-out accuracy", "largest gap in loss"]]
    for name, result in results.items():
        accuracy, gap = training.accuracies[name], training.gap_in_loss(name)
        result |= {"accuracy": accuracy, "gap_in_loss": gap}
        times = (f"{result['seconds']:.2f}", report.ratio_cell(result))
        lines.append([name, *times, f"{accuracy:.3f}", f"{gap:.1e}"])
    report.print_table(lines)
    report.print_machine(options.device)
    report.save({"contenders": results}, options)
    if not all(result["gap_in_loss"] <= LOSS_TOLERANCE for result in results.values()):
        sys.exit("error: the contenders did not learn the same model")
