"""Times forward and forward+backward beside stock PyTorch, after checking every answer.

Each contender gets its input already converted, from a fresh copy of the batch. Dense ones sit out
when a batch would pass 512 MB (8 GB on a GPU).
"""

import argparse
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from harness import measure, report, workloads
from harness.measure import Task, require_close
from harness.workloads import Workload
from peers.layers import CONTENDERS, OURS, Contender, can_run
from torch import Tensor

MODES = ("forward", "forward+backward")


def task_of(layer: Contender, mode: str, upstream: Tensor) -> Task:
    def train(x: Any) -> None:
        layer.weight.grad = layer.bias.grad = None
        layer(x).backward(upstream)

    return Task(layer if mode == "forward" else train, layer.convert)


def new_task(name: str, mode: str, sizes: tuple[int, int, int], device: torch.device) -> Task:
    rows, features, width = sizes
    ones = partial(torch.ones, device=device)
    layer = CONTENDERS[name](ones(features, width), ones(width)).requires_grad_(mode != "forward")
    return task_of(layer, mode, ones(rows, width))


def on_fresh_copies(task: Task) -> Task:
    """Our conversion reads the batch to validate it. A copy leaves it in the cache for everyone."""
    return replace(task, prepare=lambda x: task.prepare(x.copy()))


def checked_layers(
    load: Workload, upstream: Tensor, names: Iterable[str]
) -> dict[str, dict[str, Contender]]:
    """For each mode, those that pass. A peer with a wrong gradient still races forward."""
    weight, bias = (torch.randn(*rows, load.width).to(load.dtype) for rows in ([load.features], []))
    x, gradient = load.batches[0].copy(), upstream.float().cpu().numpy()
    x.data = torch.from_numpy(x.data).to(load.dtype).float().numpy()  # as the contenders see it
    added = bias.float().numpy()
    product, of_weight = x @ weight.float().numpy() + added, x.T @ gradient

    def check_backward(layer: Contender) -> None:
        out = layer(layer.convert(x))
        got = torch.autograd.grad(out, (layer.weight, layer.bias), upstream)
        require_close("its product", out, product, bias=added)
        require_close("its weight gradient", layer.in_by_out(got[0]), of_weight)
        require_close("its bias gradient", got[1], gradient.sum(0, dtype=np.float64))

    forward, backward = {}, {}
    weight, bias = weight.to(upstream.device), bias.to(upstream.device)
    for name in names:
        kind = CONTENDERS[name]
        if not can_run(kind, load.rows, load.features, upstream.device):
            continue
        with report.leaving_out_on_failure(name, OURS), torch.no_grad():
            layer = kind(weight, bias)
            out = layer(layer.convert(x))
            require_close("its product without gradients", out, product, bias=added)
            forward[name] = layer
        if name in forward:
            with report.leaving_out_on_failure(f"{name} with backward", f"{OURS} with backward"):
                check_backward(forward[name])
                backward[name] = forward[name]
    return dict(zip(MODES, (forward, backward), strict=True))


def races(
    load: Workload, options: argparse.Namespace, names: Iterable[str] = CONTENDERS, *, weigh: bool
) -> list[report.Row]:
    """One for each mode that has a peer. With `weigh`, they also measure peak memory."""
    torch.manual_seed(0)
    device, sizes = options.device, (load.rows, load.features, load.width)
    upstream = torch.randn(load.rows, load.width, device=device).to(load.dtype)
    report.progress(f"{load.name}: checking answers")
    results = []
    for mode, layers in checked_layers(load, upstream, names).items():
        if len(layers) == 1:
            print(f"{load.name}, {mode} is left out: no peer passed its check")
            continue
        report.progress(f"{load.name}: timing {mode}")
        tasks = {n: on_fresh_copies(task_of(layer, mode, upstream)) for n, layer in layers.items()}
        with torch.set_grad_enabled(mode != "forward"):
            rounds = measure.race_by_round(tasks, load.batches, options.seconds, device)
        makers = {name: partial(new_task, name, mode, sizes, device) for name in layers if weigh}
        peaks = {n: measure.peak_bytes(make, load.batches[0], device) for n, make in makers.items()}
        results.append(report.ranked(load.describe() | {"mode": mode}, rounds, peaks, OURS))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser)
    parser.add_argument("--no-memory", action="store_true", help="do not measure peak memory")
    options = report.parse(parser)
    loads = workloads.chosen(options)
    report.run_races((races(load, options, weigh=not options.no_memory) for load in loads), options)
