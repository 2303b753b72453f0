"""Times a step whose arithmetic is negligible, which leaves the fixed cost of Python and autograd.

Beside it are stock PyTorch on the same batch, and an autograd Function that does nothing.
"""

import argparse
from functools import partial
from typing import Any

import torch
from harness import measure, report, trials, workloads
from harness.measure import Task
from peers.layers import OURS
from peers.trainers import SPARSE_BAG, stock_trainers
from torch import Tensor

from parts import step

SHAPE = workloads.Shape(rows=8, features=100_000, per_row=4, width=16, skew=0.0)


class Nothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, out: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None]:
        return None, None


def main() -> None:
    options = report.parse(argparse.ArgumentParser(description=__doc__))
    load = workloads.synthetic("", SHAPE, 32)
    trial = trials.Trial(load, step.CHECKED_STEPS, options.device)
    sparse_adam = stock_trainers("lazy Adam", load, options.device)[SPARSE_BAG]
    weight, upstream = trial.start[0].detach().requires_grad_(), trial.start[2]
    tasks = {
        OURS: Task(trial.checked(partial(step.our_entrant, "AdamW")).run, lambda x: x),
        "EmbeddingBag, SparseAdam": trial.checked(partial(step.stock_entrant, sparse_adam)),
        "A Function that does nothing": Task(
            lambda out: Nothing.apply(weight, out).backward(upstream), lambda _: upstream
        ),
    }
    rounds = measure.race_by_round(tasks, load.batches, options.seconds, options.device)
    lines = [["", "Microseconds a step", report.RATIO_HEADING]]
    for name, timing in (results := report.timings(rounds, OURS)).items():
        lines.append([name, f"{timing['seconds'] * 1e6:.0f}", report.ratio_cell(timing)])
    report.print_table(lines)
    report.save({"contenders": results}, options)
