"""The choice between the CUDA kernels and the reference, and the calls into torch.cuda."""

import contextlib
import re
import sys
import types

import emulation
import pytest
import torch
from support import ROOT

from sparse_linear._core import kernels, streams
from sparse_linear._core.native import cpu_module
from sparse_linear._gpu import kernels as devices
from sparse_linear._gpu import self_check, trial

GPU = torch.device("cuda", 0)


@pytest.fixture
def backend(monkeypatch):
    """What the first use of a GPU will be given, in place of real kernels."""
    emulated = emulation.backend()
    monkeypatch.setattr(kernels, "by_device", table := {})
    monkeypatch.setattr(self_check, "by_device", table)
    check = self_check.check
    monkeypatch.setattr(self_check, "GpuKernels", lambda *_: emulated)
    monkeypatch.setattr(self_check, "check", lambda backend, _: check(backend, torch.device("cpu")))
    monkeypatch.setitem(sys.modules, "sparse_linear._cuda", emulated.module)
    monkeypatch.setattr(emulated.module, "__file__", cpu_module.__file__)
    return emulated


def assert_falls_back(cause):
    with pytest.warns(UserWarning, match=f"plain PyTorch on cuda:0: .*{cause}"):
        chosen = self_check.first_use(GPU)
    assert type(chosen) is devices.GpuReference
    assert kernels.by_device[GPU] is chosen  # so it warns only once


def test_working_kernels_are_kept_and_draw_no_random_numbers(backend):
    state = torch.get_rng_state()
    with torch.autocast("cpu"), torch.device("meta"):
        assert self_check.first_use(GPU) is kernels.by_device[GPU] is backend
    assert torch.equal(state, torch.get_rng_state())


def test_the_check_is_put_off_during_a_capture(backend, monkeypatch):
    monkeypatch.setattr(streams, "is_capturing", lambda: True)
    monkeypatch.delattr(self_check, "check")
    assert self_check.first_use(GPU) is backend
    assert GPU not in kernels.by_device


def test_not_built(backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "sparse_linear._cuda", None)
    assert_falls_back("were not built")
    assert "were not built" in self_check.status()


def test_built_from_other_sources(backend, monkeypatch):
    monkeypatch.setattr(backend.module, "source_digest", "0")
    assert_falls_back("other sources .* `pip install")


def test_rocm(backend, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert_falls_back("ROCm")


def refuse_with(error):
    def refuse(*arguments):
        raise error

    return refuse


@pytest.mark.parametrize(
    "cause",
    [
        "CUDA driver version is insufficient for CUDA runtime version",
        "no kernel image is available for execution on the device",
        "the provided PTX was compiled with an unsupported toolchain",
        "invalid device function",
    ],
)
def test_a_build_that_does_not_suit_the_machine(backend, cause):
    backend.launch = refuse_with(RuntimeError(f"CUDA error: {cause}"))
    assert_falls_back(cause)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"),
        RuntimeError("CUDA error: operation not permitted when stream is capturing"),
        RuntimeError("called a synchronizing CUDA operation"),
        MemoryError("std::bad_alloc"),
        KeyboardInterrupt("Ctrl-C"),
    ],
    ids=str,
)
def test_a_passing_error_decides_nothing(backend, error):
    backend.launch = refuse_with(error)
    with pytest.raises(type(error)):
        self_check.first_use(GPU)
    assert GPU not in kernels.by_device


def test_the_check_is_tried_again_after_a_passing_error(backend):
    backend.launch = refuse_with(RuntimeError("CUDA error: out of memory"))
    with pytest.raises(RuntimeError):
        self_check.first_use(GPU)
    del backend.launch
    assert self_check.first_use(GPU) is backend


@pytest.mark.parametrize("operation", ["forward", "weight_gradient", "values_gradient"])
def test_a_wrong_answer(backend, operation):
    right = getattr(backend, operation)
    setattr(backend, operation, lambda *arguments: right(*arguments).roll(1, 0))
    assert_falls_back(f"wrong answer in the self-check of {operation}")


@pytest.mark.parametrize("operation", ["sparse_weight_gradient", "touched_rows"])
def test_a_fault_that_only_cubs_sort_for_large_batches_has(backend, operation):
    right = getattr(backend, operation)

    def faulty(x, *arguments):
        rows = right(x, *arguments)
        is_large = int(x.offsets[-1]) > 16_000 and x.shape[-1] > 512
        return rows._replace(values=rows.values.roll(int(is_large), 0))

    setattr(backend, operation, faulty)
    assert_falls_back(f"wrong answer in the self-check of {operation}")


@pytest.mark.parametrize("kernel", ["update", "update_by_clock", "catch_up"])
def test_an_optimizer_kernel_that_does_nothing(backend, monkeypatch, kernel):
    monkeypatch.setattr(backend.module, kernel, lambda *arguments: None)
    assert_falls_back("wrong answer in the self-check of .*Rule")


def test_the_check_has_every_rule():
    text = "".join(file.read_text() for file in (ROOT / "csrc/core/optim/rules").iterdir())
    names = re.findall(r'kName = "(\w+)"', text)
    assert sorted(type(rule).__name__ for rule in trial.RULES) == sorted(names)


@pytest.mark.parametrize("current", [0, 1])
def test_kernels_get_the_stream_of_their_device_under_a_guard(monkeypatch, current):
    state = types.SimpleNamespace(current=current)

    @contextlib.contextmanager
    def guard(index):
        state.current = index
        yield
        state.current = current

    monkeypatch.setattr(torch.cuda, "current_device", lambda: state.current)
    monkeypatch.setattr(torch.cuda, "device", guard)
    monkeypatch.setattr(devices, "current_stream_handle", lambda index: 100 + index)
    gpu = devices.GpuKernels(None, torch.device("cuda", 1))
    assert gpu.launch(lambda place: (state.current, *place[:2])) == (1, 1, 101)
    assert state.current == current
