"""Trains a small classifier, exports it to each installed target, and checks and times each."""

import argparse
import importlib.util
import statistics
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import nn

import sparse_linear as sl

FEATURES = 20_000
Inputs = dict[str, np.ndarray]
Runner = Callable[[Inputs], Any]


def flat_inputs(x: sp.csr_array) -> Inputs:
    """What an artefact takes in place of a sparse argument named `input`."""
    return {
        "input_offsets": x.indptr.astype(np.int64),
        "input_indices": x.indices.astype(np.int64),
        "input_values": x.data.astype(np.float32),
    }


def saved_program(model: nn.Module, examples: list[Any], folder: Path) -> Runner:
    torch.export.save(sl.export.to_program(model, *examples), folder / "model.pt2")
    module = torch.export.load(folder / "model.pt2").module().requires_grad_(False)
    return lambda inputs: module(*map(torch.from_numpy, inputs.values()))


def inductor_package(model: nn.Module, examples: list[Any], folder: Path) -> Runner:
    from torch._inductor import aoti_compile_and_package, aoti_load_package

    program, path = sl.export.to_program(model, *examples), str(folder / "package.pt2")
    options = {"cpp.dynamic_threads": True}  # or it may crash on more threads than it has now
    package = aoti_compile_and_package(program, package_path=path, inductor_configs=options)
    module = aoti_load_package(package)
    return lambda inputs: module(*map(torch.from_numpy, inputs.values()))


def onnx_runtime(model: nn.Module, examples: list[Any], folder: Path) -> Runner:
    import onnxruntime

    sl.export.to_onnx(model, *examples, path=folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def iree_runtime(
    model: nn.Module, examples: list[Any], folder: Path, dialect: str = "torch"
) -> Runner:
    from iree import compiler, runtime

    mlir = sl.export.to_mlir(model, *examples, output_type=dialect)
    binary = compiler.compile_str(
        mlir.operation.get_asm(print_generic_op_form=True),  # the form that every version reads
        target_backends=["llvm-cpu"],
        input_type="torch" if dialect == "torch" else "tm_tensor",
        extra_args=["--iree-llvmcpu-target-cpu=host"],
    )
    module = runtime.load_vm_flatbuffer(binary, driver="local-task")
    return lambda inputs: module.main(*inputs.values()).to_host().copy()


TARGETS = {
    "torch.export": (saved_program, []),
    "AOTInductor": (inductor_package, []),
    "ONNX Runtime": (onnx_runtime, ["onnxscript", "onnxruntime"]),
    "IREE": (iree_runtime, ["torch_mlir", "iree"]),
}


def documents(rows: int, seed: int) -> tuple[sp.csr_array, torch.Tensor]:
    x = sp.random_array((rows, FEATURES), density=0.005, format="csr", dtype=np.float32, rng=seed)
    return x, torch.from_numpy(x[:, ::2].sum(1) > x[:, 1::2].sum(1)).long()


def milliseconds(call: Callable[[Any], Any], argument: Any) -> float:
    return statistics.median(timeit.repeat(lambda: call(argument), number=1, repeat=20)) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    quick = [name for name in TARGETS if name != "AOTInductor"]  # which compiles for a minute
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=quick)
    targets = {name: TARGETS[name] for name in parser.parse_args().targets}
    torch.manual_seed(0)
    model = nn.Sequential(sl.SparseLinear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer = sl.optim.AdamW(model.parameters(), lr=0.01)
    for seed in range(50):
        x, labels = documents(256, seed)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    x, _ = documents(256, seed=99)
    model.requires_grad_(False)
    print(f"eager: {milliseconds(model, x):.2f} ms for {x.shape[0]} rows and {x.nnz:,} entries")
    with tempfile.TemporaryDirectory() as folder:
        for name, (build, needs) in targets.items():
            if not all(map(importlib.util.find_spec, needs)):
                print(f"{name}: not installed")
                continue
            run = build(model, [x[:1]], Path(folder))  # one row is example enough
            np.testing.assert_allclose(run(flat_inputs(x)), model(x), rtol=1e-4, atol=1e-4)
            print(f"{name}: same answers, {milliseconds(run, flat_inputs(x)):.2f} ms")


if __name__ == "__main__":
    main()
