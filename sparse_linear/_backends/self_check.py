"""Decides whether a GPU can use the CUDA kernels."""

import importlib
from typing import Any

import torch
from torch import Tensor

from sparse_linear._backends.devices import Gpu
from sparse_linear._backends.native import NativeBackend
from sparse_linear._backends.reference import REFERENCE, Backend
from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._native import check_sources


class UnusableError(Exception):
    """The kernels cannot be used, and why."""


def native_module() -> Any:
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


def is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def check(backend: NativeBackend, device: torch.device) -> None:
    """Runs every kernel on small integers, a long row and a hot column among them."""
    numbers = torch.arange(1200, device="cpu")
    values = (numbers % 5 - 2).float()
    offsets = numbers.new_tensor([0, 3, 3, *range(1100, 1201)])
    rows, features, width = len(offsets) - 1, 9, 12
    x = trusted_batch(offsets, numbers % 2 * (numbers % 7), values, torch.Size((rows, features)))
    weight = values[: features * width].view(features, width)
    upstream = values.repeat(2)[: rows * width].view(rows, width)

    def results(of: Backend, x: SparseBatch, weight: Tensor, upstream: Tensor) -> list[Tensor]:
        return [
            of.forward(x, weight, weight[1], 2.0, 3.0),
            of.weight_gradient(x, upstream, 2.0),
            *of.sparse_weight_gradient(x, upstream, 2.0),
            of.values_gradient(x, upstream, weight, 2.0),
        ]

    try:
        got = results(backend, x.to(device), weight.to(device), upstream.to(device))
        got = [result.cpu() for result in got]
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels
    except (RuntimeError, ValueError, BufferError) as error:
        built = backend.kernels.build_description()
        raise UnusableError(f"the kernels, built with {built}, do not run ({error})") from error
    if not all(map(torch.equal, got, results(REFERENCE, x, weight, upstream))):
        raise UnusableError("the CUDA kernels gave a wrong answer in their self-check")


def status() -> str:
    """One line for `python -m sparse_linear`."""
    try:
        module = native_module()
        built = f"built with {module.build_description()}"
        if not torch.cuda.is_available():
            cause = "PyTorch sees no GPU" if torch.version.cuda else "this PyTorch has no CUDA"
            return f"not in use: {cause} ({built})"
        device = torch.device("cuda", torch.cuda.current_device())
        check(NativeBackend(Gpu(module, device)), device)
    except UnusableError as error:
        return f"not in use: {error}"
    return f"in use on {torch.cuda.get_device_name(device)} ({built})"
