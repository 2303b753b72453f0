"""Times whole training steps replayed from a CUDA graph, beside stock PyTorch.

A step starts from a batch on the device, in the contender's own form, and a replay pays for copying
it into the graph's input. Every peer runs eagerly and, if it can be captured, replayed too. Batches
are thinned to one number of entries, so no peer pays for padding. Every update is checked, replays
included. The CPU runs the same steps without graphs, which only rehearses the script.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import torch
from harness import report, trials, workloads
from harness.measure import Task
from harness.trials import EPS, Enter, Entrant, Trial
from harness.workloads import Shape, Workload
from peers.graphs import WARM_UP_STEPS, Replayed
from peers.layers import OURS, Ours
from peers.trainers import MODES, SPARSE_BAG, MakeTrainer, Trainer, rule_of, stock_trainers
from torch import Tensor

import sparse_linear as sl

CHECKED_STEPS = WARM_UP_STEPS + 2
PROBE_SHAPE = Shape(1024, 5000, 20, 16, 1.0)  # past the sizes at which PyTorch changes kernels

Pair = tuple[str, str]  # a mode and a peer


def ours(mode: str, weight: Tensor, bias: Tensor) -> Trainer:
    name, updates = MODES[mode]
    layer = Ours(weight, bias)
    updates = "dense" if updates == "deferred" else updates  # which cannot be captured
    kind = getattr(sl.optim, name)
    optimizer = kind(layer.parameters(), eps=EPS, updates=updates, capturable=True)
    return Trainer(layer, [optimizer], rule_of(mode))


def eager(make: MakeTrainer, weight: Tensor, bias: Tensor, upstream: Tensor) -> Entrant:
    trainer = make(weight, bias)
    return trainer.entrant(Task(partial(trainer.step, upstream=upstream), trainer.layer.convert))


def replayed(make: MakeTrainer, weight: Tensor, bias: Tensor, upstream: Tensor) -> Entrant:
    trainer = make(weight, bias)
    return trainer.entrant(Task(Replayed(trainer, upstream), trainer.layer.convert))


def probe_load() -> Workload:
    return workloads.with_equal_entries(workloads.synthetic("", PROBE_SHAPE, CHECKED_STEPS))


def try_to_replay(pair: Pair, device: torch.device) -> None:
    (mode, peer), load = pair, probe_load()
    make = stock_trainers(mode, load, device, capturable=True)[peer]
    Trial(load, CHECKED_STEPS, device).checked(partial(replayed, make))


def those_that_replay(pairs: list[Pair], device: torch.device) -> set[Pair]:
    """Each is tried in a process of its own, since a failed capture leaves PyTorch unusable."""

    def failure_of(pair: Pair) -> BaseException | None:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            return fresh.submit(try_to_replay, pair, device).exception()

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = dict(zip(pairs, pool.map(failure_of, pairs), strict=True))
    for (mode, peer), failure in failures.items():
        if failure is not None:
            reason = str(failure).partition("\n")[0]
            print(f"{peer}, replayed with {mode}, is left out: {reason}")
    return {pair for pair, failure in failures.items() if failure is None}


def capturable_peers(device: torch.device) -> set[Pair]:
    report.progress("finding the peers that can be captured")
    load = probe_load()
    pairs = [(mode, peer) for mode in MODES for peer in stock_trainers(mode, load, device)]
    # PyTorch's sparse optimizers coalesce the gradient, which waits for the device.
    pairs = [(mode, peer) for mode, peer in pairs if peer != SPARSE_BAG]
    if device.type == "cuda":
        return those_that_replay(pairs, device)
    return {(mode, peer) for mode, peer in pairs if peer != "addmm + SciPy"}  # no static input


def race(load: Workload, mode: str, pairs: set[Pair], options: argparse.Namespace) -> report.Row:
    entrants: dict[str, Enter] = {OURS: partial(replayed, partial(ours, mode))}
    for peer, make in stock_trainers(mode, load, options.device, capturable=True).items():
        entrants[f"{peer}, eager"] = partial(eager, make)
        if (mode, peer) in pairs:
            entrants[f"{peer}, replayed"] = partial(replayed, make)
    return trials.race(load, f"replayed {mode}", entrants, CHECKED_STEPS, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser)
    options = report.parse(parser)
    pairs = capturable_peers(options.device)
    loads = map(workloads.with_equal_entries, workloads.chosen(options))
    races = ([race(load, mode, pairs, options) for mode in MODES] for load in loads)
    report.run_races(races, options)
