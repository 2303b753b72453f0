"""The fixtures that run one suite over every back end and instruction set."""

import importlib

import emulation
import pytest
import torch
from hypothesis import HealthCheck, settings
from support import ROOT

from sparse_linear import _backends
from sparse_linear._backends.native import NativeBackend
from sparse_linear._backends.reference import REFERENCE
from sparse_linear._native import cpu_module
from sparse_linear._training import deferral

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

CPU = torch.device("cpu")
INSTRUCTION_SETS = cpu_module.instruction_sets()
CUDA_KERNELS = ["emulator", "cuda"] if torch.cuda.is_available() else ["emulator"]

collect_ignore = [] if torch.cuda.is_available() else ["backends/test_cuda_streams.py"]


@pytest.fixture(autouse=True)
def _fresh_state():
    threads, instruction_set = torch.get_num_threads(), cpu_module.instruction_set()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
    cpu_module.use_instruction_set(instruction_set)


def select(name, monkeypatch):
    if name == "reference":
        monkeypatch.setitem(_backends.by_device, CPU, REFERENCE)
    elif name == "emulator":
        monkeypatch.setitem(_backends.by_device, CPU, emulation.backend())
    elif name == "cuda":
        gpu = torch.device("cuda", torch.cuda.current_device())
        assert isinstance(_backends.backend_for(torch.empty(0, device=gpu)), NativeBackend)
        return gpu
    elif name != "cpu":
        cpu_module.use_instruction_set(name)
    return CPU


@pytest.fixture(params=["cpu", "reference", *CUDA_KERNELS])
def device(request, monkeypatch):
    """Selects each back end in turn, and gives the device that its tensors live on."""
    return select(request.param, monkeypatch)


@pytest.fixture(params=[*INSTRUCTION_SETS, "reference", *CUDA_KERNELS])
def kernel_device(request, monkeypatch):
    """As `device`, with the CPU once for each instruction set."""
    return select(request.param, monkeypatch)


@pytest.fixture(params=CUDA_KERNELS)
def cuda_device(request, monkeypatch):
    """As `device`, for the CUDA kernels alone."""
    return select(request.param, monkeypatch)


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request):
    cpu_module.use_instruction_set(request.param)


@pytest.fixture
def script(monkeypatch):
    """Imports a module of examples/ or bench/."""
    for folder in ("examples", "bench"):
        monkeypatch.syspath_prepend(ROOT / folder)
    return importlib.import_module


@pytest.fixture
def defer_small_weights(monkeypatch):
    monkeypatch.setattr(deferral, "is_cheaper_to_defer", lambda *_: True)
