"""Times whole training steps, from a SciPy batch to updated weights, beside stock PyTorch.

Peers use torch.optim's fused dense optimizer or, where it has one, its sparse one. On the CPU, lazy
Adam and Adagrad also meet a hand-written step on the batch's own rows, and FBGEMM's fused table if
it is installed. Every contender's update is checked. Deferred AdamW is charged its mean over all
the batches, with the final flush. Run it on an idle machine.
"""

import fair_start  # noqa: F401

# isort: split
import argparse
from collections.abc import Iterator
from dataclasses import dataclass

import measure
import report
import scipy.sparse as sp
import torch
import workloads
from compacted import COMPACTED_STEPS
from expected_update import ExpectedUpdate
from layers import CONTENDERS, OURS, Contender, EmbeddingBag, FusedTable, can_run
from measure import Task
from torch import Tensor, nn
from workloads import Workload

import sparse_linear as sl

MODES = {
    "lazy Adam": ("Adam", "lazy"),
    "Adagrad": ("Adagrad", "dense"),
    "AdamW": ("AdamW", "deferred"),
}
CHECKED_STEPS = 3
EPS = 1e-3  # with a tiny one, rounding decides the sign of a first step whose gradient is near zero

Trainer = tuple[nn.Module, list[torch.optim.Optimizer]]


@dataclass
class Peer:
    name: str
    task: Task
    weight: Tensor  # (features, width), updated in place
    bias: Tensor
    rule: str  # the optimizer of torch.optim whose weight it must match


def ours(mode: str, weight: Tensor, bias: Tensor) -> Trainer:
    name, updates = MODES[mode]
    layer = sl.SparseLinear(*weight.shape, device=weight.device, sparse_grad=True)
    layer.weight.data.copy_(weight)
    layer.bias.data.copy_(bias)
    return layer, [getattr(sl.optim, name)(layer.parameters(), eps=EPS, updates=updates)]


def peers(
    mode: str, load: Workload, weight: Tensor, bias: Tensor, upstream: Tensor
) -> Iterator[Peer]:
    dense_rule = MODES[mode][0]
    stock = getattr(torch.optim, dense_rule)
    options = {"eps": EPS, "fused": weight.is_cpu or mode != "Adagrad"}

    def peer(name: str, layer: Contender, rule: str, *optimizers: torch.optim.Optimizer) -> Peer:
        task = task_of(layer, list(optimizers), upstream)
        return Peer(name, task, layer.trained_weight(), layer.bias, rule)

    if mode != "AdamW":
        rule = rule_of(mode)
        layer = EmbeddingBag(weight, bias)
        layer.sparse_grad = True
        sparse = getattr(torch.optim, rule)([layer.weight], eps=EPS)
        yield peer("EmbeddingBag, sparse", layer, rule, sparse, stock([layer.bias], **options))
        del layer, sparse  # several copies of the weight
        for name, kind in COMPACTED_STEPS.items() if weight.is_cpu else ():
            by_hand = kind(weight, bias, upstream, dense_rule, EPS)
            yield Peer(name, Task(by_hand, sp.csr_array.copy), by_hand.weight, by_hand.bias, rule)
            del by_hand
    if mode == "Adagrad" and FusedTable.can_hold(weight):
        layer = FusedTable(weight, bias, EPS)
        yield peer("FBGEMM's fused table", layer, dense_rule, stock([layer.bias], **options))
    for name, kind in CONTENDERS.items():
        if name != OURS and can_run(kind, load.rows, load.features, weight.device):
            layer = kind(weight, bias)
            yield peer(name, layer, dense_rule, stock(layer.parameters(), **options))


def rule_of(mode: str) -> str:
    return "SparseAdam" if mode == "lazy Adam" else mode


def task_of(layer: nn.Module, optimizers: list[torch.optim.Optimizer], upstream: Tensor) -> Task:
    def step(x: sp.csr_array) -> None:
        layer.zero_grad()
        layer(layer.convert(x) if isinstance(layer, Contender) else x).backward(upstream)
        for optimizer in optimizers:
            optimizer.step()

    is_deferred = optimizers[0].defaults.get("updates") == "deferred"
    return Task(step, sp.csr_array.copy, optimizers[0].flush if is_deferred else None)


def race(load: Workload, mode: str, options: argparse.Namespace) -> report.Row:
    report.progress(f"{load.name}: {mode}")
    torch.manual_seed(0)
    device = options.device
    weight = torch.zeros(load.features, load.width, device=device).uniform_(-0.01, 0.01)
    bias, upstream = weight[0], torch.randn(load.rows, load.width, device=device) / load.rows
    first_batches = load.batches[:CHECKED_STEPS]
    expected = ExpectedUpdate(first_batches, weight, bias, upstream, EPS)

    def seconds_of_first_steps(task: Task) -> list[float]:
        return [measure.seconds_of(task.run, task.prepare(x), device) for x in first_batches]

    layer, optimizers = ours(mode, weight, bias)
    tasks = {OURS: task_of(layer, optimizers, upstream)}
    seconds_of_first_steps(tasks[OURS])
    optimizers[0].flush()
    expected.require(rule_of(mode), layer.weight, layer.bias)
    fastest = float("inf")
    for peer in peers(mode, load, weight, bias, upstream):
        with report.leaving_out_on_failure(peer.name, OURS):
            seconds_of_first_steps(peer.task)
            expected.require(peer.rule, peer.weight, peer.bias)
            # Each peer holds several copies of the weight, so only the fastest so far is kept.
            if (seconds := min(seconds_of_first_steps(peer.task))) < fastest:
                fastest, tasks = seconds, {OURS: tasks[OURS], peer.name: peer.task}
    finalists = measure.race_by_round(tasks, load.batches, options.seconds, device)
    return report.ranked(load.describe() | {"mode": mode}, finalists, {}, OURS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser, batches=64)
    options = report.parse(parser)
    loads = workloads.chosen(options)
    report.run_races(([race(load, mode, options) for mode in MODES] for load in loads), options)


if __name__ == "__main__":
    main()
