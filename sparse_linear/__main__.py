"""`python -m sparse_linear`: what is installed, and which kernels will run."""

import platform

import numpy as np
import scipy
import torch

from sparse_linear import __version__
from sparse_linear._backends import self_check
from sparse_linear._native import cpu_module, why_no_kernels


def main() -> None:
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


if __name__ == "__main__":
    main()
