"""Times our AdamW with dense and with deferred updates, and fits the costs that choose one.

Deferral is forced, even where it loses. Each step starts from a batch on the device that touches a
known number of rows. Both updates are checked first.
"""

import argparse
import itertools
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import scipy.sparse as sp
import torch
from harness import measure, report, workloads
from harness.measure import Task
from harness.trials import EPS, Entrant, Trial
from harness.workloads import Workload, positive
from peers.layers import Ours
from peers.trainers import Trainer
from torch import Tensor

import sparse_linear as sl
from sparse_linear._deferred import costs

BATCHES = 8
CHECKED_STEPS = 3
ENTRIES_A_ROW = 16
COSTS = ("a step", "a row", "a byte")


def load_of(features: int, width: int, touched: int) -> Workload:
    random = np.random.default_rng(0)
    offsets = np.append(np.arange(0, touched, ENTRIES_A_ROW), touched)

    def batch() -> sp.csr_array:
        columns = random.choice(features, touched, replace=False)
        parts = (np.ones(touched, np.float32), columns, offsets)
        return workloads.canonical(sp.csr_array(parts, shape=(len(offsets) - 1, features)))

    return Workload("", [batch() for _ in range(BATCHES)], width)


def entrant(updates: str, weight: Tensor, bias: Tensor, upstream: Tensor) -> Entrant:
    layer = Ours(weight, bias)
    optimizer = sl.optim.AdamW(layer.parameters(), eps=EPS, updates=updates)
    trainer = Trainer(layer, [optimizer], "AdamW")

    def finish() -> None:
        if bool(optimizer.pending_steps(layer.weight)) != (updates == "deferred"):
            raise measure.WrongAnswerError(f"the updates were not {updates}")
        optimizer.flush()

    return trainer.entrant(Task(partial(trainer.step, upstream=upstream), layer.convert, finish))


def point(features: int, width: int, touched: int, options: argparse.Namespace) -> report.Row:
    report.progress(f"{touched:,} rows of {features:,} x {width}")
    load = load_of(features, width, touched)
    trial = Trial(load, CHECKED_STEPS, options.device)
    would_defer = touched < costs.most_touched_rows(trial.start[0], False)
    with mock.patch.object(costs, "most_touched_rows", return_value=np.inf):
        # A long run seldom flushes, so the timed steps leave that out.
        tasks = {
            updates: replace(trial.checked(partial(entrant, updates)), finish=None)
            for updates in ("dense", "deferred")
        }
        seconds = measure.race(tasks, load.batches, options.seconds, options.device)
    sizes = {"features": features, "width": width, "touched": touched}
    return sizes | seconds | {"chosen": "deferred" if would_defer else "dense"}


def fitted_costs(points: list[report.Row]) -> dict[str, float] | None:
    """In bytes of a full pass, as `_deferred/costs.py` has them. None if the points cannot tell.

    The product is common to both times, so only their difference is modelled.
    """
    features, width, touched, dense, deferred = (
        np.array([each[key] for each in points], float)
        for key in ("features", "width", "touched", "dense", "deferred")
    )
    row_bytes, noise = width * torch.float32.itemsize, dense + deferred
    terms = np.stack([features * row_bytes, -np.ones(len(points)), -touched, -touched * row_bytes])
    terms /= noise
    scales = np.abs(terms).max(1)
    solution, _, rank, _ = np.linalg.lstsq(terms.T / scales, (dense - deferred) / noise, rcond=None)
    seconds_a_byte, *seconds = (solution / scales).tolist()
    if rank < len(terms) or seconds_a_byte <= 0:
        return None
    return {name: each / seconds_a_byte for name, each in zip(COSTS, seconds, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = partial(parser.add_argument, type=positive, nargs="+")
    add("--features", default=[2**14, 2**18, 2**21], help="the rows of each weight to try")
    add("--widths", default=[16, 128], help="its outputs")
    add("--touched", default=[2**10, 2**14, 2**17], help="the rows that a batch touches")
    options = report.parse(parser)
    if min(options.touched) > max(options.features):
        parser.error("some --touched must be at most some --features")

    points: list[report.Row] = []
    for features, width, touched in itertools.product(
        options.features, options.widths, options.touched
    ):
        if touched <= features:
            points.append(point(features, width, touched, options))
            report.save({"points": points, "costs": fitted_costs(points)}, options)

    lines = [["weight", "touched rows", "dense ms", "deferred ms", "chosen today"]]
    for each in points:
        sizes = ["{features:,} x {width}".format(**each), f"{each['touched']:,}"]
        times = [f"{each[updates] * 1e3:.3f}" for updates in ("dense", "deferred")]
        lines.append([*sizes, *times, each["chosen"]])
    report.print_table(lines)
    for name, cost in (fitted_costs(points) or {}).items():
        print(f"Deferring {name} costs as much as {cost:,.1f} bytes of a full pass.")
    report.print_machine(options.device)
