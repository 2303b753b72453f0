"""Measures the int8 layer: its size, its accuracy, and its speed beside float32 and PyTorch's own.

The accuracy is that of the text example's classifier. The speeds are for inference on batches that
are ready made, with random weights.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import measure, report, workloads
from torch import Tensor

import sparse_linear as sl

# isort: split
import text_classifier
import text_data

OURS, FLOAT, PYTORCH = "int8", "float32", "PyTorch's 8-bit bag"


def accuracies(corpus: text_data.Corpus, width: int) -> report.Row:
    torch.manual_seed(0)
    x = text_classifier.tf_idf(corpus)
    model = text_classifier.new_model(x.shape[1], width, corpus.classes, 0.2)
    optimizer = sl.optim.AdamW(model.parameters(), 3e-3, updates="deferred")

    def fetch(rows: np.ndarray) -> tuple[Any, Tensor]:
        return x[rows], corpus.targets(rows, "cpu")

    batches = text_classifier.shuffled_batches(corpus.train, 128, 2)
    text_classifier.train(model, optimizer, batches, fetch)
    results = {}
    for name, layer in {
        FLOAT: model[0],
        OURS: sl.QuantizedSparseLinear.from_float(model[0]),
    }.items():
        model[0] = layer
        size = sum(tensor.nbytes for tensor in layer.state_dict().values())
        accuracy = text_classifier.accuracy(model, fetch, corpus.test)
        results[name] = {"bytes": size, "accuracy": accuracy}
    lines = (
        [name, report.megabytes(r["bytes"]), f"{r['accuracy']:.3f}"] for name, r in results.items()
    )
    report.print_table([["Layer", "MB", "Held-out accuracy"], *lines])
    return results


@torch.no_grad()
def race(load: workloads.Workload, options: argparse.Namespace) -> dict[str, report.Row]:
    report.progress(load.name)
    device = options.device
    layer = sl.SparseLinear(load.features, options.width, bias=False, device=device)
    packed = torch.ops.quantized.embedding_bag_byte_prepack(layer.weight.detach().cpu()).to(device)

    def bag(x: sl.SparseBatch) -> Tensor:
        return torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
            packed, x.indices, x.offsets, per_sample_weights=x.values, include_last_offset=True
        )

    runs = {OURS: sl.QuantizedSparseLinear.from_float(layer), FLOAT: layer, PYTORCH: bag}
    batches = [sl.as_batch(x).to(device, torch.float32) for x in load.batches]
    x, half_a_step = batches[0], layer.weight.abs().max() / 255
    allowed = 1.01 * half_a_step * x.with_values(x.values.abs()).sum(1)[:, None]
    for name, run in runs.items():
        if not ((run(x) - layer(x)).abs() <= allowed).all():
            raise measure.WrongAnswerError(f"{name} is off by more than its rounding explains")
    tasks = {name: measure.Task(run, lambda x: x) for name, run in runs.items()}
    return report.timings(measure.race_by_round(tasks, batches, options.seconds, device), OURS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        help="as for examples/text_classifier.py (default: Python's standard library)",
    )
    add("--features", type=workloads.positive, default=4_000_000, help="of the large weight")
    add("--width", type=workloads.positive, default=128)
    options = report.parse(parser)
    corpus = workloads.corpus(options.data)
    trained = accuracies(corpus, options.width)

    text, random = workloads.canonical(corpus.counts), np.random.default_rng(0)
    documents = [text[random.integers(text.shape[0], size=256)] for _ in range(32)]
    loads = [workloads.Workload("256 documents", documents, options.width)]
    for name, rows, entries, skew in [
        ("1,024 rows of 100, uniform", 1024, 100, 0.0),
        ("1,024 rows of 100, skewed", 1024, 100, 1.0),
        ("4,096 rows of 1, uniform", 4096, 1, 0.0),
    ]:
        shape = workloads.Shape(rows, options.features, entries, options.width, skew=skew)
        loads.append(workloads.synthetic(name, shape, 400 if entries == 1 else 32))
    speeds = {load.name: race(load, options) for load in loads}
    lines = [[report.RATIO_HEADING, "our ms", FLOAT, PYTORCH]]
    for name, result in speeds.items():
        peers = (report.ratio_cell(result[peer]) for peer in (FLOAT, PYTORCH))
        lines.append([name, f"{result[OURS]['seconds'] * 1e3:.3f}", *peers])
    report.print_table(lines)
    report.print_machine(options.device)
    report.save({"trained": trained, "speeds": speeds}, options)
