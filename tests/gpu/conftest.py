"""One fixture for streams, graphs and waits: on the emulator, and on a GPU if there is one."""

import contextlib
import gc
import types
import warnings

import pytest
import torch

from sparse_linear._core import kernels
from sparse_linear._core.kernels import NativeKernels

HAS_GPU = torch.cuda.is_available()
collect_ignore = [] if HAS_GPU else ["test_cuda_streams.py"]


class RealRuntime:
    def __init__(self):
        self.device = torch.device("cuda", torch.cuda.current_device())
        assert isinstance(kernels.kernels_for(torch.empty(0, device=self.device)), NativeKernels)

    @contextlib.contextmanager
    def counting(self):
        counts = types.SimpleNamespace()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield counts
            finally:
                torch.cuda.set_sync_debug_mode("default")
        counts.waits = sum("called a synchronizing" in str(warning.message) for warning in caught)

    @contextlib.contextmanager
    def side_stream(self):
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            yield side
        torch.cuda.current_stream().wait_stream(side)

    @contextlib.contextmanager
    def capture(self):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            # PyTorch warns of an empty graph, as a refusal leaves.
            torch.ones(1, device=self.device)
            yield graph


@pytest.fixture(autouse=True)
def _no_garbage_collection():
    """Freeing an earlier test's graph would spoil a capture."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=["emulator", "cuda"] if HAS_GPU else ["emulator"])
def gpu(request, monkeypatch):
    if request.param == "cuda":
        return RealRuntime()
    from emulated_runtime import Runtime

    return Runtime(monkeypatch)


@pytest.fixture(params=["emulator"])
def emulator(monkeypatch):
    """For what only the emulator can count."""
    from emulated_runtime import Runtime

    return Runtime(monkeypatch)
