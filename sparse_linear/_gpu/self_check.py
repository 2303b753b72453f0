"""Decides whether a GPU can use the CUDA kernels."""

import importlib
import re
from typing import Any

import torch
from torch import Tensor

from sparse_linear._core import streams
from sparse_linear._core.kernels import by_device, fall_back
from sparse_linear._core.native import HAS_KERNELS, check_sources
from sparse_linear._core.reference import REFERENCE, Kernels
from sparse_linear._gpu import graphs, trial
from sparse_linear._gpu.kernels import GpuKernels, GpuReference

# In cudaGetErrorString's words: the build does not suit the driver or the GPU. A lack of memory or
# a busy device is not among them.
_LASTING_CUDA_ERROR = re.compile(
    r"CUDA error: [^\n]*(driver|kernel image|PTX|forward compatibility|too many resources"
    r"|invalid (argument|configuration|device function)|named symbol|not supported)"
)


class UnusableError(Exception):
    """The kernels cannot be used, and why."""


def first_use(device: torch.device) -> Kernels:
    graphs.watch_steps()
    try:
        kernels = GpuKernels(native_module(), device)
        # The check waits for the device, which a capture forbids. A later call will make it.
        if not streams.is_capturing():
            check(kernels, device)
            by_device[device] = kernels
    except UnusableError as error:
        return fall_back(device, str(error), GpuReference())
    return kernels


def native_module() -> Any:
    if not HAS_KERNELS:
        raise UnusableError("the native module is not in use")
    if torch.version.hip is not None:
        raise UnusableError("this PyTorch is for ROCm")
    try:
        module = importlib.import_module("sparse_linear._cuda")
        check_sources(module)
    except ModuleNotFoundError:
        raise UnusableError(
            "the CUDA kernels were not built (install again with nvcc on the path; "
            "SPARSE_LINEAR_CUDA=1 makes the install say what is missing)"
        ) from None
    except ImportError as error:
        raise UnusableError(f"the CUDA module does not load ({error})") from error
    return module


def check(kernels: GpuKernels, device: torch.device) -> None:
    """Raises UnusableError only for a cause that will last. Any other leaves the question open."""
    try:
        got = trial.results(kernels, device)
    except (RuntimeError, ValueError, BufferError) as error:
        if isinstance(error, RuntimeError) and not _LASTING_CUDA_ERROR.search(str(error)):
            raise
        built = kernels.module.build_description()
        raise UnusableError(f"the kernels, built with {built}, do not run ({error})") from error
    for name, answers in trial.results(REFERENCE, torch.device("cpu")).items():
        if not all(map(_agree, got[name], answers)):
            raise UnusableError(f"the CUDA kernels gave a wrong answer in the self-check of {name}")


def _agree(got: Tensor, answer: Tensor) -> bool:
    """The sums are of small integers, so this tolerance is for the optimizers alone."""
    return got.shape == answer.shape and bool(((got - answer).abs() <= 1e-4).all())


def status() -> str:
    """One line for `python -m sparse_linear`."""
    try:
        module = native_module()
        built = f"built with {module.build_description()}"
        if not torch.cuda.is_available():
            cause = "PyTorch sees no GPU" if torch.version.cuda else "this PyTorch has no CUDA"
            return f"not in use: {cause} ({built})"
        device = torch.device("cuda", torch.cuda.current_device())
        check(GpuKernels(module, device), device)
    except UnusableError as error:
        return f"not in use: {error}"
    return f"in use on {torch.cuda.get_device_name(device)} ({built})"
