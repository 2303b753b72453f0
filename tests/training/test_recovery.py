"""Training goes on after Ctrl-C, and after a failed allocation."""

import contextlib
import copy
import itertools
import multiprocessing
import resource
import signal
import sys
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest
import torch
from interrupts import is_interrupted
from support import batch_of
from torch.utils._python_dispatch import TorchDispatchMode

import sparse_linear as sl
from sparse_linear._core.native import cpu_module


class Run:
    def __init__(self, updates, features=30, width=3, **options):
        torch.manual_seed(0)
        self.layer = sl.SparseLinear(features, width, dtype=torch.float64, **options)
        self.optimizer = sl.optim.AdamW(self.layer.parameters(), lr=0.05, updates=updates)

    def backward(self, x):
        self.optimizer.zero_grad()
        self.layer(x).square().sum().backward()

    def train(self, batches):
        for x in batches:
            self.backward(x)
            self.optimizer.step()
        return self

    def everything(self):
        return self.layer.state_dict(), self.optimizer.state_dict()["state"]


@pytest.fixture
def batches(defer_small_weights):
    return [batch_of([3, 2], 30) for _ in range(8)]


@pytest.mark.parametrize("updates", ["dense", "deferred", "lazy"])
@pytest.mark.slow
def test_ctrl_c_anywhere_between_steps_changes_nothing(batches, updates):
    want = Run(updates, sparse_grad=True).train(batches).everything()
    for line in itertools.count():
        run = Run(updates, sparse_grad=True).train(batches[:4])
        if not is_interrupted(lambda run=run: (run.backward(batches[4]), run.everything()), line):
            break
        torch.testing.assert_close(run.train(batches[4:]).everything(), want, rtol=1e-6, atol=1e-6)
    assert line > 100


def test_ctrl_c_within_a_step_leaves_later_drift_right(batches):
    for line in itertools.count():
        deferring, flushed = runs = [Run("deferred", sparse_grad=True) for _ in range(2)]
        for run in runs:  # SGD's drift is exact, so a flush changes nothing
            run.optimizer = sl.optim.SGD(
                run.layer.parameters(), 0.01, 0.9, 0, 1, updates="deferred"
            )
            run.train(batches[:4]).backward(batches[4])
        if not all(is_interrupted(run.optimizer.step, line) for run in runs):
            break
        flushed.optimizer.flush()
        got, want = (run.train(batches[5:]).everything() for run in (deferring, flushed))
        torch.testing.assert_close(got, want)
    assert line > 100


def step_of(run, parameter):
    return copy.deepcopy([parameter.detach(), dict(run.optimizer.state[parameter])])


def is_close(got, want):
    return torch.allclose(got[0], want[0]) and all(
        torch.allclose(got[1][name], value) for name, value in want[1].items()
    )


@pytest.mark.parametrize("updates", ["dense", "deferred", "lazy"])
def test_a_parameter_takes_an_interrupted_step_whole_or_not_at_all(batches, updates):
    def ready():
        run = Run(updates, sparse_grad=True).train(batches[:3])
        run.backward(batches[3])
        return run

    before, after = ready(), ready()
    after.optimizer.step()
    outcomes = set()
    for line in itertools.count():
        run = ready()
        if not is_interrupted(run.optimizer.step, line):
            break
        assert torch.is_grad_enabled()
        for name in ("weight", "bias"):
            got, *ends = (step_of(r, getattr(r.layer, name)) for r in (run, before, after))
            outcomes.add(tuple(is_close(got, end) for end in ends))
    assert outcomes == {(True, False), (False, True)}


@pytest.mark.parametrize(
    "options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str
)
@pytest.mark.parametrize("taken", [0, 1])
def test_ctrl_c_waits_for_the_end_of_a_step_that_pytorch_takes(options, taken):
    class CtrlC(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator._schema.is_mutable:
                signal.raise_signal(signal.SIGINT)
            return operator(*args, **(kwargs or {}))

    weights = [torch.ones(3), torch.ones(3)]
    ours, theirs = (
        p.Adam([w], **options) for p, w in zip((sl.optim, torch.optim), weights, strict=True)
    )
    for weight, optimizer in zip(weights, (ours, theirs), strict=True):
        weight.grad = torch.arange(3.0)
        for _ in range(taken):
            optimizer.step()
    theirs.step()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job may ignore it
    try:
        with pytest.raises(KeyboardInterrupt), CtrlC():
            ours.step()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert torch.is_grad_enabled()
    torch.testing.assert_close(*weights)
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@contextlib.contextmanager
def running_out_of_memory(spare=8 << 20):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + spare, limits[1]))
    try:
        with pytest.raises((MemoryError, RuntimeError), match=r"bad_alloc|allocate memory"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def train_through_failed_allocations():
    """Each thing that fails needs more than the 64 MB that malloc may hold in reserve."""
    small, tall, long = (batch_of(n, 300_000) for n in ([5] * 900, [0] * 400_000, [8_000_000]))
    run, twin, dense = (Run("deferred", 300_000, 32, sparse_grad=s) for s in (True, True, False))
    del dense.optimizer  # so that its gradient is written out
    twin.train([small] * 2)
    long_out, dense_out = run.layer(long).sum(), dense.layer(small).sum()
    with running_out_of_memory():  # for the output
        run.layer(tall)
    with running_out_of_memory():  # for scratch space
        long_out.backward()
    with running_out_of_memory():  # for a dense gradient
        dense_out.backward()
    run.backward(small)
    with running_out_of_memory():  # for the moments
        run.optimizer.step()
    torch.testing.assert_close(run.train([small] * 2).everything(), twin.everything())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
@pytest.mark.slow
def test_a_failed_allocation_raises_and_loses_nothing():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        fresh.submit(train_through_failed_allocations).result()


def test_an_impossible_block_raises():
    with pytest.raises(MemoryError):
        cpu_module.new_gradient(torch.ones(1), (2**29, 2**29), True)
