"""A race of training steps: each update is checked, and then we meet the fastest peers."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import torch
from peers.layers import OURS
from torch import Tensor

from harness import measure, report
from harness.expected_update import ExpectedUpdate
from harness.measure import Task
from harness.workloads import Workload

EPS = 1e-3  # with a tiny one, rounding decides the sign of a first step whose gradient is near zero
TIMED_STEPS = 3
# Each peer holds several copies of the weight. A GPU has room for those that its trials, which are
# short and so noisy, may have put in the wrong order.
FINALISTS = {"cpu": 1, "cuda": 3}


@dataclass
class Entrant:
    task: Task
    weight: Tensor  # (features, width), updated in place
    bias: Tensor
    rule: str  # the optimizer whose weight it must match, as ExpectedUpdate names it


Enter = Callable[[Tensor, Tensor, Tensor], Entrant]  # from a weight, a bias and a gradient


class Trial:
    """Gives every entrant the same start and the same first batches."""

    def __init__(self, load: Workload, steps: int, device: torch.device) -> None:
        torch.manual_seed(0)
        weight = torch.zeros(load.features, load.width, device=device).uniform_(-0.01, 0.01)
        upstream = torch.randn(load.rows, load.width, device=device) / load.rows
        self.start, self.device = (weight, weight[0], upstream), device
        self.batches = [load.batches[step % len(load.batches)] for step in range(steps)]
        self.expected = ExpectedUpdate(self.batches, *self.start, EPS)

    def checked(self, enter: Enter) -> Task:
        entrant = enter(*self.start)
        for x in self.batches:
            entrant.task.run(entrant.task.prepare(x))
        if entrant.task.finish is not None:
            entrant.task.finish()
        self.expected.require(entrant.rule, entrant.weight, entrant.bias)
        return entrant.task

    def seconds_of(self, task: Task) -> float:
        inputs = map(task.prepare, self.batches[:TIMED_STEPS])
        return min(measure.seconds_of(task.run, x, self.device) for x in inputs)


def race(
    load: Workload,
    mode: str,
    entrants: dict[str, Enter],
    checked_steps: int,
    options: argparse.Namespace,
) -> report.Row:
    report.progress(f"{load.name}: {mode}")
    trial = Trial(load, checked_steps, options.device)
    tasks = {OURS: trial.checked(entrants[OURS])}
    seconds: dict[str, float] = {}
    for name in (name for name in entrants if name != OURS):
        with report.leaving_out_on_failure(name, OURS):
            task = trial.checked(entrants[name])
            seconds[name], tasks[name] = trial.seconds_of(task), task
            del task
        fastest = sorted(seconds, key=seconds.__getitem__)[: FINALISTS[options.device.type]]
        tasks = {kept: tasks[kept] for kept in (OURS, *fastest)}
    finalists = measure.race_by_round(tasks, load.batches, options.seconds, options.device)
    about = load.describe() | {"mode": mode, "trial_seconds": seconds}
    return report.ranked(about, finalists, {}, OURS)
