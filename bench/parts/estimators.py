"""Times SparseMLPClassifier and scikit-learn's MLPClassifier to the same held-out accuracy.

All have one hidden layer of the same width, and take the same float32 tf-idf matrix in batches of
200. The goal is the best accuracy of MLPClassifier, with its defaults, in --epochs epochs, less
half a point. Each is charged for setting up, and for training and predicting until it first reaches
that. The defaults differ in learning rate, so MLPClassifier also runs at our starting rate. Ours
runs with several seeds, and the median counts.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from harness import report, workloads
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits

from sparse_linear.sklearn import SparseMLPClassifier

# isort: split
import text_classifier
import text_data

OURS, PEER, TUNED_PEER = "SparseMLPClassifier", "MLPClassifier", "MLPClassifier at 0.005"
MARGIN = 0.005  # about one standard error of an accuracy on 20 Newsgroups


class Epoch(NamedTuple):
    seconds: float  # since the start
    accuracy: float


class Problem:
    def __init__(self, corpus: text_data.Corpus, width: int) -> None:
        if not isinstance(corpus.labels, np.ndarray):
            raise SystemExit("This benchmark needs one label for each row.")
        x, y = workloads.canonical(text_classifier.tf_idf(corpus)), corpus.labels
        self.train, self.test = ((x[rows], y[rows]) for rows in (corpus.train, corpus.test))
        self.classes, self.width = np.unique(y), width

    def epochs(self, name: str, seed: int = 0) -> Iterator[Epoch]:
        kind = SparseMLPClassifier if name == OURS else MLPClassifier
        options = {"learning_rate_init": 0.005} if name == TUNED_PEER else {}
        kind((2,)).partial_fit(np.eye(2), [0, 1], classes=[0, 1])  # imports stay out of the time
        # Given a seed, MLPClassifier would take the rows in the same order on every call.
        model = kind((self.width,), random_state=np.random.RandomState(seed), **options)
        seconds = 0.0
        while True:
            began = time.perf_counter()
            accuracy = model.partial_fit(*self.train, classes=self.classes).score(*self.test)
            seconds += time.perf_counter() - began
            report.progress(f"{name}: {accuracy:.4f} after {seconds:.2f} s")
            yield Epoch(seconds, accuracy)


def summary(curve: list[Epoch], goal: float) -> dict[str, Any]:
    reached = next((n for n, epoch in enumerate(curve, 1) if epoch.accuracy >= goal), None)
    return {
        "epochs_to_goal": reached,
        "seconds_to_goal": None if reached is None else curve[reached - 1].seconds,
        "seconds_an_epoch": curve[-1].seconds / len(curve),
        "best_accuracy": max(epoch.accuracy for epoch in curve),
        "curve": curve,
    }


def race(problem: Problem, epochs: int, seeds: int) -> tuple[float, dict[str, dict[str, Any]]]:
    peer = list(islice(problem.epochs(PEER), epochs))
    goal = max(epoch.accuracy for epoch in peer) - MARGIN
    tuned = []
    for epoch in islice(problem.epochs(TUNED_PEER), math.ceil(epochs / 2)):
        tuned.append(epoch)
        if epoch.accuracy >= goal:
            break
    runs = [summary(list(islice(problem.epochs(OURS, s), epochs)), goal) for s in range(seeds)]
    times = [run["seconds_to_goal"] or math.inf for run in runs]
    ours = runs[times.index(statistics.median_high(times))] | {"by_seed": runs}
    return goal, {OURS: ours, PEER: summary(peer, goal), TUNED_PEER: summary(tuned, goal)}


def cells(result: dict[str, Any], ours: dict[str, Any], key: str) -> list[str]:
    if result[key] is None:
        return ["-", "-"]
    return [f"{result[key]:.2f}", "-" if ours[key] is None else f"{result[key] / ours[key]:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="as for the text example (default: Python's standard library)")
    add("--width", type=workloads.positive, default=100)
    add("--epochs", type=workloads.positive, default=6)
    add("--seeds", type=workloads.positive, default=3)
    options = report.parse(parser)
    options.device = torch.device("cpu")  # the estimators have no other
    corpus = workloads.corpus(options.data)
    with threadpool_limits(options.threads):
        goal, results = race(Problem(corpus, options.width), options.epochs, options.seeds)

    print(f"The goal is a held-out accuracy of {goal:.4f}.")
    lines = [["", "best accuracy", "epochs to goal", "seconds", "/ ours", "s an epoch", "/ ours"]]
    for name, result in results.items():
        to_goal, an_epoch = (
            cells(result, results[OURS], key) for key in ("seconds_to_goal", "seconds_an_epoch")
        )
        accuracy, epochs = f"{result['best_accuracy']:.4f}", str(result["epochs_to_goal"] or "-")
        lines.append([name, accuracy, epochs, *to_goal, *an_epoch])
    report.print_table(lines)
    report.print_machine(options.device)
    report.save({"goal": goal, "contenders": results}, options)
    if results[OURS]["epochs_to_goal"] is None:
        sys.exit(f"error: {OURS} did not reach the accuracy of {PEER}")
