"""Each of these fails if PyTorch changes a private name that the package relies on."""

import importlib
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import sparse_linear as sl
from sparse_linear._core import private
from sparse_linear._deferred import views
from sparse_linear.distributed._private import is_in_backward
from sparse_linear.export._programs import sizes_not_specialized


def test_transforms_are_detected():
    seen = [private.is_transforming()]

    def record(x):
        seen.append(private.is_transforming())
        return x.sum()

    torch.func.grad(record)(torch.ones(1))
    torch.func.vmap(record)(torch.ones(1))
    with forward_ad.dual_level():
        record(torch.ones(1))
    assert seen == [False, True, True, True]


def test_zero_tensors_are_detected():
    assert private.is_zero_tensor(torch._efficientzerotensor(2))
    assert not private.is_zero_tensor(torch.zeros(2))


def test_coo_parts_are_read_as_stored():
    x = torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 3.0], (2,), check_invariants=False)
    assert private.coo_indices(x).tolist() == [[1, 0, 1]]
    assert private.coo_values(x).tolist() == [1, 2, 3]


@pytest.mark.parametrize("moment", ["pre", "post"])
@pytest.mark.parametrize("is_global", [False, True])
def test_step_hooks_run_once(is_global, moment):
    optimizer, calls = sl.optim.SGD([torch.ones(1)]), []
    if is_global:
        register = getattr(
            importlib.import_module("torch.optim.optimizer"),
            f"register_optimizer_step_{moment}_hook",
        )
    else:
        register = getattr(optimizer, f"register_step_{moment}_hook")
    with register(lambda *_: calls.append(moment)):
        optimizer.step()
    assert calls == [moment]


def test_the_profiler_sees_a_step():
    optimizer = sl.optim.SGD([torch.ones(1)])
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.function_events]


def test_the_compiler_stays_out_of_marked_functions():
    graphs = []

    def double(x):
        return x * 2

    def count(graph, _):
        graphs.append(graph)
        return graph

    def triple(x):
        return x * 3

    for function in (private.not_compiled(double), private.never_entered_by_compiler(triple)):
        assert torch.compile(function, backend=count)(torch.ones(1)) > 1
    assert graphs == []


def test_export_keeps_a_size_of_one_dynamic():
    sizes = [{0: torch.export.Dim.AUTO}]
    with sizes_not_specialized():
        program = torch.export.export(torch.nn.ReLU(), (torch.ones(1),), dynamic_shapes=sizes)
    assert program.module()(torch.ones(3)).shape == (3,)


def test_tracers_are_detected():
    seen = []
    make_fx(lambda x: seen.append(private.is_tracing()) or x)(torch.ones(1))
    make_fx(lambda x: seen.append(private.is_tracing()) or x, pre_dispatch=True)(torch.ones(1))
    with FlopCounterMode(display=False), torch.device("cpu"):
        seen.append(private.is_tracing())
    assert seen == [True, True, False]


def test_a_backward_pass_is_detected():
    x, seen = torch.ones((), requires_grad=True), [is_in_backward()]
    x.register_hook(lambda _: seen.append(is_in_backward()))
    x.backward()
    assert seen == [False, True]


def test_the_users_of_memory_are_counted():
    x = torch.ones(3)
    alone = views.storage_users(x.untyped_storage()._cdata)
    others = [x[1:], x.numpy()]
    assert views.storage_users(x.untyped_storage()._cdata) == alone + len(others)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_native_owner_is_detected(requires_grad):
    x = torch.ones(3, requires_grad=requires_grad)
    assert not views.has_native_owner(x)
    saving_graph = x * torch.ones(3, requires_grad=True)
    assert views.has_native_owner(x)
    del saving_graph
    assert not views.has_native_owner(x)


def test_lent_memory_is_told_from_pytorchs_own():
    own = torch.ones(3)
    array, address = own.numpy(), own.data_ptr()
    assert views.is_allocated_by_pytorch(own)
    assert own.data_ptr() == address
    assert not views.is_allocated_by_pytorch(torch.from_numpy(array))


def test_memory_sent_to_another_process_is_known():
    sent, kept = torch.ones(3), torch.ones(3)
    ForkingPickler.dumps(sent)
    assert [views.is_private(tensor) for tensor in (sent, kept)] == [False, True]
