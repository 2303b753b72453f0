"""The choice between the CUDA kernels and the reference, and the calls into torch.cuda."""

import contextlib
import sys
import types

import emulation
import pytest
import torch

from sparse_linear import _backends
from sparse_linear._backends import devices, self_check
from sparse_linear._backends.reference import REFERENCE
from sparse_linear._native import cpu_module

GPU = torch.device("cuda", 0)


@pytest.fixture
def backend(monkeypatch):
    """What the first use of a GPU will be given, in place of real kernels."""
    emulated = emulation.backend()
    monkeypatch.setattr(_backends, "by_device", {})
    check = self_check.check
    monkeypatch.setattr(_backends, "NativeBackend", lambda device: emulated)
    monkeypatch.setattr(self_check, "check", lambda backend, _: check(backend, torch.device("cpu")))
    monkeypatch.setattr(self_check, "is_capturing", lambda device: False)
    monkeypatch.setitem(sys.modules, "sparse_linear._cuda", emulated.kernels)
    monkeypatch.setattr(emulated.kernels, "__file__", cpu_module.__file__)
    return emulated


def assert_falls_back(cause):
    with pytest.warns(UserWarning, match=f"plain PyTorch on cuda:0: .*{cause}"):
        assert _backends._first_use(GPU) is REFERENCE
    assert _backends.by_device[GPU] is REFERENCE  # so it warns only once


def test_working_kernels_are_kept_and_draw_no_random_numbers(backend):
    state = torch.get_rng_state()
    with torch.autocast("cpu"), torch.device("meta"):
        assert _backends._first_use(GPU) is _backends.by_device[GPU] is backend
    assert torch.equal(state, torch.get_rng_state())


def test_the_check_is_put_off_during_a_capture(backend, monkeypatch):
    monkeypatch.setattr(self_check, "is_capturing", lambda device: True)
    monkeypatch.delattr(self_check, "check")
    assert _backends._first_use(GPU) is backend
    assert GPU not in _backends.by_device


def test_not_built(backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "sparse_linear._cuda", None)
    assert_falls_back("were not built")
    assert "were not built" in self_check.status()


def test_built_from_other_sources(backend, monkeypatch):
    monkeypatch.setattr(backend.kernels, "source_digest", "0")
    assert_falls_back("other sources .* `pip install")


def test_rocm(backend, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert_falls_back("ROCm")


def test_a_driver_that_is_too_old(backend):
    def refuse(*arguments):
        raise RuntimeError("CUDA error: CUDA driver version is insufficient")

    backend.device.run = refuse
    assert_falls_back("driver version is insufficient")


@pytest.mark.parametrize("operation", ["forward", "weight_gradient", "values_gradient"])
def test_a_wrong_answer(backend, operation):
    right = getattr(backend, operation)
    setattr(backend, operation, lambda *arguments: right(*arguments).roll(1, 0))
    assert_falls_back("wrong answer")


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
    gpu = devices.Gpu(None, torch.device("cuda", 1))
    assert gpu.run(lambda place: (state.current, *place[:2])) == (1, 1, 101)
    assert state.current == current
