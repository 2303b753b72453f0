"""Fits logistic regression to a synthetic click log, beside Vowpal Wabbit and scikit-learn.

Each makes one pass, in order, and is charged for making its model and reading its rows: ours and
scikit-learn's from a SciPy matrix, and Vowpal Wabbit's from a cache file that is built beforehand.
Evaluation is not charged. `pip install vowpalwabbit` adds that peer.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import click_log, report
from harness.click_log import ClickLog
from harness.workloads import positive
from peers import vowpal
from sklearn.linear_model import SGDClassifier
from torch import nn

import sparse_linear as sl

# Every rate is the best of a few, by held-out log loss on a million rows. Both FTRLs share theirs.
OPTIMIZERS = {
    "SparseLinear, FTRL": partial(sl.optim.FTRL, lr=0.1, beta=1.0, l1=0.0, l2=0.0),
    "SparseLinear, Adagrad": partial(sl.optim.Adagrad, lr=0.1, initial_accumulator_value=2.0),
}
VOWPAL_SETTINGS = {
    "VW": ["--learning_rate=0.35"],
    "VW, FTRL": ["--ftrl", "--ftrl_alpha=0.1", "--ftrl_beta=1"],
}
SCIKIT_SETTINGS = {
    "SGDClassifier": {"eta0": 0.008},
    "SGDClassifier, averaged": {"eta0": 0.03, "average": True},
}
OURS = next(iter(OPTIMIZERS))
MOST_PASSES, EVALUATIONS_IN_A_PASS = 2, 40

Outcome = tuple[float, float]  # seconds of training, and held-out log loss


def our_steps(name: str, log: ClickLog, batch_size: int, passes: int) -> Iterator[nn.Module]:
    """Gives the layer after each step."""
    layer = sl.SparseLinear(log.x.shape[1], 1)
    nn.init.zeros_(layer.weight)
    optimizer = OPTIMIZERS[name](layer.parameters())
    x, clicks = sl.as_batch(log.x), torch.from_numpy(log.clicks)[:, None]
    for start in list(range(0, len(x), batch_size)) * passes:
        rows = slice(start, start + batch_size)
        # A sum makes a rate mean what it does to the peers, which update after every row.
        loss = nn.functional.binary_cross_entropy_with_logits(
            layer(x[rows]), clicks[rows], reduction="sum"
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield layer


@torch.no_grad()
def log_loss_of(layer: nn.Module, held_out: ClickLog) -> float:
    return held_out.log_loss(layer(held_out.x)[:, 0].numpy())


def our_pass(name: str, training: ClickLog, held_out: ClickLog, batch_size: int) -> Outcome:
    began = time.perf_counter()
    *_, layer = our_steps(name, training, batch_size, passes=1)
    return time.perf_counter() - began, log_loss_of(layer, held_out)


def our_curve(name: str, training: ClickLog, held_out: ClickLog, batch_size: int) -> list[Outcome]:
    steps = -(-len(training.clicks) // batch_size)
    interval = max(steps // EVALUATIONS_IN_A_PASS, 1)
    curve, seconds, resumed = [], 0.0, time.perf_counter()
    for step, layer in enumerate(our_steps(name, training, batch_size, MOST_PASSES), 1):
        if step % interval == 0 or step % steps == 0:
            seconds += time.perf_counter() - resumed
            curve.append((seconds, log_loss_of(layer, held_out)))
            resumed = time.perf_counter()
    return curve


def scikit_pass(training: ClickLog, held_out: ClickLog, **settings: Any) -> Outcome:
    began = time.perf_counter()
    model = SGDClassifier(
        "log_loss", penalty=None, learning_rate="constant", shuffle=False, **settings
    )
    model.partial_fit(training.x, training.clicks, classes=[0, 1])
    return time.perf_counter() - began, held_out.log_loss(model.decision_function(held_out.x))


def race(passes: dict[str, Callable[[], Outcome]], rounds: int) -> dict[str, report.Row]:
    outcomes: dict[str, list[Outcome]] = {name: [] for name in passes}
    for turn in range(rounds):
        report.progress(f"round {turn + 1}")
        for name, one_pass in passes.items():
            outcomes[name].append(one_pass())
    times = {name: [s for s, _ in each] for name, each in outcomes.items()}
    timings = report.timings(times, OURS)
    return {name: timing | {"log_loss": outcomes[name][0][1]} for name, timing in timings.items()}


def seconds_to_reach(log_loss: float, curves: list[list[Outcome]]) -> float | None:
    """The least over rounds, as for a pass."""
    return min((s for curve in curves for s, loss in curve if loss <= log_loss), default=None)


def print_results(results: dict[str, report.Row]) -> None:
    lines = [["One pass", "seconds", report.RATIO_HEADING, "held-out log loss"]]
    for name, r in results.items():
        lines.append([name, f"{r['seconds']:.2f}", report.ratio_cell(r), f"{r['log_loss']:.4f}"])
    report.print_table(lines)
    print()
    lines = [["Seconds to the log loss of", "itself", *OPTIMIZERS]]
    for name, r in results.items():
        if name not in OPTIMIZERS:
            ours = ("not reached" if s is None else f"{s:.2f}" for s in r["reached_in"].values())
            lines.append([name, f"{r['seconds']:.2f}", *ours])
    report.print_table(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("rows", 1_000_000), ("batch-size", 4096), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=positive, default=default)
    options = report.parse(parser)
    options.device = torch.device("cpu")
    if options.rows < 10:
        parser.error("--rows must be at least 10, as a tenth is held out")
    report.progress("making the rows")
    logs = click_log.training_and_held_out(options.rows)
    next(our_steps(OURS, logs[1], options.batch_size, 1))  # torch.optim imports much on first use
    passes = {name: partial(our_pass, name, *logs, options.batch_size) for name in OPTIMIZERS}
    passes |= {name: partial(scikit_pass, *logs, **s) for name, s in SCIKIT_SETTINGS.items()}
    with tempfile.TemporaryDirectory() as folder:
        if vowpal.is_installed():
            report.progress("building Vowpal Wabbit's caches")
            rabbit = vowpal.VowpalWabbit(*logs, Path(folder))
            passes |= {name: partial(rabbit.one_pass, *s) for name, s in VOWPAL_SETTINGS.items()}
        else:
            print("Vowpal Wabbit is left out: it needs `pip install vowpalwabbit`")
        results = race(passes, options.rounds)

    report.progress("following our log loss")
    curves = {
        name: [our_curve(name, *logs, options.batch_size) for _ in range(options.rounds)]
        for name in OPTIMIZERS
    }
    for peer in results.keys() - OPTIMIZERS.keys():
        target = results[peer]["log_loss"]
        results[peer]["reached_in"] = {n: seconds_to_reach(target, c) for n, c in curves.items()}
    print_results(results)
    report.print_machine(options.device)
    sizes = {"rows": options.rows, "batch_size": options.batch_size}
    report.save(sizes | {"contenders": results, "curves": curves}, options)
