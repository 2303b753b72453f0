"""`python -m sparse_linear`: what is installed, and which kernels will run."""

import platform

import numpy as np
import scipy
import torch

from sparse_linear import __version__
from sparse_linear._backends import self_check
from sparse_linear._native import cpu_module


def main() -> None:
    available = ", ".join(cpu_module.instruction_sets())
    facts = {
        "sparse_linear": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "PyTorch": torch.__version__,
        "NumPy": np.__version__,
        "SciPy": scipy.__version__,
        "native module": cpu_module.__file__,
        "instruction set": f"{cpu_module.instruction_set()} (available: {available})",
        "threads": torch.get_num_threads(),
        "CUDA kernels": self_check.status(),
    }
    for name, fact in facts.items():
        print(f"{name:17}{fact}")


if __name__ == "__main__":
    main()
