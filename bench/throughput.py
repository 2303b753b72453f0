"""Times forward and forward+backward beside stock PyTorch, after checking every answer.

Each contender gets its input already converted. Dense ones sit out when a batch would pass 512 MB
(8 GB on a GPU). Run it on an idle machine.
"""

import fair_start  # noqa: F401

# isort: split
import argparse
from collections.abc import Iterable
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


def checked_layers(load: Workload, upstream: Tensor, names: Iterable[str]) -> dict[str, Contender]:
    weight, bias = (torch.randn(*rows, load.width).to(load.dtype) for rows in ([load.features], []))
    x, gradient = load.batches[0], upstream.float().cpu().numpy()
    product, of_weight = x @ weight.float().numpy() + bias.float().numpy(), x.T @ gradient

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
    for name in names:
        kind = CONTENDERS[name]
        if can_run(kind, load.rows, load.features, upstream.device):
            with report.leaving_out_on_failure(name, OURS):
                layers[name] = check(kind(weight, bias).to(upstream.device))
    return layers


def races(
    load: Workload, options: argparse.Namespace, names: Iterable[str] = CONTENDERS, *, weigh: bool
) -> list[report.Row]:
    """One for each mode. With `weigh`, they also measure peak memory."""
    torch.manual_seed(0)
    device, sizes = options.device, (load.rows, load.features, load.width)
    upstream = torch.randn(load.rows, load.width, device=device).to(load.dtype)
    report.progress(f"{load.name}: checking answers")
    layers = checked_layers(load, upstream, names)
    results = []
    for mode in MODES:
        report.progress(f"{load.name}: timing {mode}")
        tasks = {name: task_of(layer, mode, upstream) for name, layer in layers.items()}
        with torch.set_grad_enabled(mode != "forward"):
            seconds = measure.race(tasks, load.batches, options.seconds, device)
        makers = {name: partial(new_task, name, mode, sizes, device) for name in layers if weigh}
        peaks = {n: measure.peak_bytes(make, load.batches[0], device) for n, make in makers.items()}
        results.append(report.ranked(load.describe() | {"mode": mode}, seconds, peaks, OURS))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser)
    options = report.parse(parser)
    loads = workloads.chosen(options)
    report.run_races((races(load, options, weigh=True) for load in loads), options)


if __name__ == "__main__":
    main()
