"""`python -m sparse_linear`: what is installed, and which kernels will run."""

import argparse
import platform
import runpy
import sys
from pathlib import Path

import numpy as np
import scipy
import torch

from sparse_linear import __version__, addmm, multi_hot
from sparse_linear._core import strategies
from sparse_linear._core.native import cpu_module, why_no_kernels
from sparse_linear._gpu import self_check


def print_facts() -> None:
    facts = {
        "sparse_linear": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "PyTorch": torch.__version__,
        "NumPy": np.__version__,
        "SciPy": scipy.__version__,
        "threads": torch.get_num_threads(),
    }
    if why_no_kernels is None:
        available = ", ".join(cpu_module.instruction_sets())
        facts["native module"] = cpu_module.__file__
        facts["instruction set"] = f"{cpu_module.instruction_set()} (available: {available})"
        facts["CUDA kernels"] = self_check.status()
    else:
        facts["native module"] = f"not in use: {why_no_kernels}"
    for name, fact in facts.items():
        print(f"{name:17}{fact}")


def run_samples() -> None:
    for width in (1, 16, 128):
        weight = torch.zeros(100_000, width, requires_grad=True)
        batches = [multi_hot(torch.randint(100_000, (256, 50)), 100_000) for _ in range(20)]
        for x in batches * 5:
            torch.autograd.grad(addmm(None, x, weight).sum(), weight)


def print_strategies(command: list[str]) -> None:
    if why_no_kernels is not None:
        sys.exit(f"error: the native module is not in use: {why_no_kernels}")
    if command and not Path(command[0]).is_file():
        sys.exit(f"error: there is no script {command[0]}")
    try:
        if command:
            sys.argv = command
            sys.path.insert(0, str(Path(command[0]).parent))
            runpy.run_path(command[0], run_name="__main__")
        else:
            run_samples()
    finally:
        print(strategies.table(cpu_module))


def main() -> None:
    parser = argparse.ArgumentParser("python -m sparse_linear", description=__doc__)
    parser.add_argument(
        "--strategies",
        nargs=argparse.REMAINDER,
        help="run the script and arguments that follow, or else a few sample products, and show "
        "the strategies that the CPU kernels chose",
    )
    command = parser.parse_args().strategies
    print_facts() if command is None else print_strategies(command)


if __name__ == "__main__":
    main()
