"""Times whole training steps, from a SciPy batch to updated weights, beside stock PyTorch.

Peers use torch.optim's fused dense optimizer or, where it has one, its sparse one. FBGEMM's fused
table joins them if it is installed. Deferred AdamW is charged its mean over all the batches, with
the final flush. Run it on an idle machine.
"""

import fair_start  # noqa: F401

# isort: split
import argparse
from collections.abc import Iterator

import measure
import report
import scipy.sparse as sp
import torch
import workloads
from layers import CONTENDERS, OURS, Contender, EmbeddingBag, FusedTable, can_run
from measure import Task, require_close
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


def ours(mode: str, weight: Tensor, bias: Tensor) -> Trainer:
    name, updates = MODES[mode]
    layer = sl.SparseLinear(*weight.shape, device=weight.device, sparse_grad=True)
    layer.weight.data.copy_(weight)
    layer.bias.data.copy_(bias)
    return layer, [getattr(sl.optim, name)(layer.parameters(), eps=EPS, updates=updates)]


def peers(mode: str, load: Workload, weight: Tensor, bias: Tensor) -> Iterator[tuple[str, Trainer]]:
    """The first is the one whose weights ours must equal."""
    stock = getattr(torch.optim, MODES[mode][0])
    options = {"eps": EPS, "fused": weight.is_cpu or mode != "Adagrad"}
    if mode != "AdamW":
        bag = EmbeddingBag(weight, bias)
        bag.sparse_grad = True
        sparse = torch.optim.SparseAdam if mode == "lazy Adam" else stock
        optimizers = [sparse([bag.weight], eps=EPS), stock([bag.bias], **options)]
        yield "EmbeddingBag, sparse", (bag, optimizers)
    if mode == "Adagrad" and FusedTable.can_hold(weight):
        table = FusedTable(weight, bias, EPS)
        yield "FBGEMM's fused table", (table, [stock([table.bias], **options)])
    for name, kind in CONTENDERS.items():
        if name != OURS and can_run(kind, load.rows, load.features, weight.device):
            layer = kind(weight, bias)
            yield name, (layer, [stock(layer.parameters(), **options)])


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

    def trained_briefly(trainer: Trainer) -> Task:
        task = task_of(*trainer, upstream)
        for x in load.batches[:CHECKED_STEPS]:
            task.run(x)
        return task

    trainer = ours(mode, weight, bias)
    tasks = {OURS: trained_briefly(trainer)}
    trainer[1][0].flush()
    seconds = {}
    for name, (layer, optimizers) in peers(mode, load, weight, bias):
        task = trained_briefly((layer, optimizers))
        if not seconds:
            moved = [(w.detach() - weight).cpu() for w in (trainer[0].weight, layer.weight)]
            require_close("our update", moved[0], moved[1].numpy(), tolerance=1e-2)
        # Each peer holds several copies of the weight, so only the fastest so far is kept.
        seconds[name] = min(measure.seconds_of(task.run, x, device) for x in load.batches[:3])
        if seconds[name] == min(seconds.values()):
            tasks = {OURS: tasks[OURS], name: task}
    finalists = measure.race(tasks, load.batches, options.seconds, device)
    return report.ranked(load.describe() | {"mode": mode}, finalists, {}, OURS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser, batches=64)
    options = report.parse(parser)
    loads = workloads.chosen(options)
    report.run_races(([race(load, mode, options) for mode in MODES] for load in loads), options)


if __name__ == "__main__":
    main()
