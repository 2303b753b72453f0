"""Times forward and forward+backward beside stock PyTorch, after checking every answer.

Each contender gets its input already converted. Dense ones sit out when a batch would pass 512 MB
(8 GB on a GPU). Run it on an idle machine.
"""

import fair_start  # noqa: F401

# isort: split
import argparse
from functools import partial
from typing import Any

import measure
import numpy as np
import report
import torch
import workloads
from layers import CONTENDERS, OURS, Contender, can_run
from measure import Task, require_close
from torch import Tensor
from workloads import Workload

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


def checked_layers(load: Workload, upstream: Tensor) -> dict[str, Contender]:
    weight, bias = torch.randn(load.features, load.width), torch.randn(load.width)
    x, gradient = load.batches[0], upstream.cpu().numpy()
    product, of_weight = x @ weight.numpy() + bias.numpy(), x.T @ gradient

    def check(layer: Contender) -> Contender:
        out = layer(layer.convert(x))
        got = torch.autograd.grad(out, (layer.weight, layer.bias), upstream)
        require_close("its product", out, product)
        require_close("its weight gradient", layer.in_by_out(got[0]), of_weight)
        require_close("its bias gradient", got[1], gradient.sum(0, dtype=np.float64))
        with torch.no_grad():
            require_close("its product without gradients", layer(layer.convert(x)), product)
        return layer

    layers = {}
    for name, kind in CONTENDERS.items():
        if can_run(kind, load.rows, load.features, upstream.device):
            with report.leaving_out_on_failure(name, OURS):
                layers[name] = check(kind(weight, bias).to(upstream.device))
    return layers


def benchmark(load: Workload, options: argparse.Namespace) -> list[report.Row]:
    torch.manual_seed(0)
    device, sizes = options.device, (load.rows, load.features, load.width)
    upstream = torch.randn(load.rows, load.width, device=device)
    report.progress(f"{load.name}: checking answers")
    layers = checked_layers(load, upstream)
    races = []
    for mode in MODES:
        report.progress(f"{load.name}: timing {mode}")
        tasks = {name: task_of(layer, mode, upstream) for name, layer in layers.items()}
        with torch.set_grad_enabled(mode != "forward"):
            seconds = measure.race(tasks, load.batches, options.seconds, device)
        makers = {name: partial(new_task, name, mode, sizes, device) for name in layers}
        peaks = {n: measure.peak_bytes(make, load.batches[0], device) for n, make in makers.items()}
        races.append(report.ranked(load.describe() | {"mode": mode}, seconds, peaks, OURS))
        report.print_race(races[-1])
    return races


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser)
    options = report.parse(parser)
    report.run_races((benchmark(load, options) for load in workloads.chosen(options)), options)


if __name__ == "__main__":
    main()
