"""Times a layer's forward pass in each runtime that it can be exported to, beside the layer itself.

Every contender is handed its own format, ready made, and its answers are checked first. The layer
is also timed on the SciPy matrix itself, which it must then check, as each export does.
"""

import argparse
import importlib.util
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch
from harness import measure, report, workloads

import sparse_linear as sl

# isort: split
import export_model

EAGER, BATCHES = "eager", 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        help="as for examples/text_classifier.py (default: Python's standard library)",
    )
    add("--rows", type=workloads.positive, nargs="+", default=[1, 32, 256])
    add("--width", type=workloads.positive, default=128)
    add("--targets", nargs="+", choices=export_model.TARGETS, default=list(export_model.TARGETS))
    add("--int8", action="store_true", help="export a QuantizedSparseLinear")
    options = report.parse(parser)
    options.device = torch.device("cpu")  # where these runtimes run
    x = workloads.canonical(workloads.corpus(options.data).counts).astype(np.float32)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    layer: torch.nn.Module = sl.SparseLinear(x.shape[1], options.width)
    if options.int8:
        layer = sl.QuantizedSparseLinear.from_float(layer)
    tasks = {
        EAGER: measure.Task(layer, sl.as_batch),
        "eager, from SciPy": measure.Task(layer, lambda batch: batch),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name in options.targets:
            build, needs = export_model.TARGETS[name]
            if all(map(importlib.util.find_spec, needs)):
                report.progress(f"exporting to {name}")
                tasks[name] = measure.Task(
                    build(layer, [x[:2]], Path(folder)), export_model.flat_inputs
                )
        results = {rows: race(tasks, x, rows, options) for rows in options.rows}

    lines = [["ms (time / eager)", *(f"{rows} rows" for rows in results)]]
    for name in tasks:
        timings = (result[name] for result in results.values())
        lines.append([name, *(f"{t['seconds'] * 1e3:.3f} ({t['ratio']:.1f})" for t in timings)])
    report.print_table(lines)
    report.print_machine(options.device)
    report.save({"by_rows": results}, options)


def race(
    tasks: dict[str, measure.Task], x: sp.csr_array, rows: int, options: argparse.Namespace
) -> dict[str, report.Row]:
    random = np.random.default_rng(0)
    batches = [x[random.integers(x.shape[0], size=rows)] for _ in range(max(BATCHES, 256 // rows))]
    for batch in batches[:2]:
        answers = {name: task.run(task.prepare(batch)) for name, task in tasks.items()}
        for name, answer in answers.items():
            measure.require_close(name, torch.as_tensor(answer), answers[EAGER])
    return report.timings(
        measure.race_by_round(tasks, batches, options.seconds, options.device), EAGER
    )
