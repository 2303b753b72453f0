"""Times whole training steps, from a SciPy batch to updated weights, beside stock PyTorch.

Peers use torch.optim's fused dense optimizer or, where it has one, its sparse one. On the CPU, lazy
Adam and Adagrad also meet a hand-written step on the batch's own rows. FBGEMM's fused table joins
in if it is installed. Every contender's update is checked. Deferred AdamW is charged its mean over
all the batches, with the final flush.
"""

import argparse
from functools import partial

import scipy.sparse as sp
import torch
from harness import report, trials, workloads
from harness.measure import Task
from harness.trials import EPS, Enter, Entrant
from harness.workloads import Workload
from peers.compacted import COMPACTED_STEPS
from peers.layers import OURS
from peers.trainers import MODES, MakeTrainer, rule_of, stock_trainers
from torch import Tensor

import sparse_linear as sl

CHECKED_STEPS = 3


def ours(mode: str, weight: Tensor, bias: Tensor) -> tuple[sl.SparseLinear, torch.optim.Optimizer]:
    name, updates = MODES[mode]
    layer = sl.SparseLinear(*weight.shape, device=weight.device)
    layer.weight.data.copy_(weight)
    layer.bias.data.copy_(bias)
    return layer, getattr(sl.optim, name)(layer.parameters(), eps=EPS, updates=updates)


def task_of(layer: sl.SparseLinear, optimizer: torch.optim.Optimizer, upstream: Tensor) -> Task:
    def step(x: sp.csr_array) -> None:
        layer.zero_grad()
        layer(x).backward(upstream)
        optimizer.step()

    is_deferred = optimizer.defaults["updates"] == "deferred"
    return Task(step, sp.csr_array.copy, optimizer.flush if is_deferred else None)


def our_entrant(mode: str, weight: Tensor, bias: Tensor, upstream: Tensor) -> Entrant:
    layer, optimizer = ours(mode, weight, bias)
    return Entrant(task_of(layer, optimizer, upstream), layer.weight, layer.bias, rule_of(mode))


def stock_entrant(make: MakeTrainer, weight: Tensor, bias: Tensor, upstream: Tensor) -> Entrant:
    trainer = make(weight, bias)
    task = Task(lambda x: trainer.step(trainer.layer.convert(x), upstream), sp.csr_array.copy)
    return trainer.entrant(task)


def compacted_entrant(
    name: str, mode: str, weight: Tensor, bias: Tensor, upstream: Tensor
) -> Entrant:
    by_hand = COMPACTED_STEPS[name](weight, bias, upstream, MODES[mode][0], EPS)
    return Entrant(Task(by_hand, sp.csr_array.copy), by_hand.weight, by_hand.bias, rule_of(mode))


def race(load: Workload, mode: str, options: argparse.Namespace) -> report.Row:
    entrants: dict[str, Enter] = {OURS: partial(our_entrant, mode)}
    if options.device.type == "cpu" and mode != "AdamW":
        entrants |= {name: partial(compacted_entrant, name, mode) for name in COMPACTED_STEPS}
    for name, make in stock_trainers(mode, load, options.device).items():
        entrants[name] = partial(stock_entrant, make)
    return trials.race(load, mode, entrants, CHECKED_STEPS, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser, batches=64)
    options = report.parse(parser)
    loads = workloads.chosen(options)
    report.run_races(([race(load, mode, options) for mode in MODES] for load in loads), options)
