"""PyTorch's rules for streams, waiting and graphs. Collected only where there is a GPU."""

import warnings

import pytest
import torch
from support import assert_equal, batch_of, computed, expected, operands
from twins import behind

import sparse_linear as sl
from sparse_linear._core import kernels
from sparse_linear._core.kernels import NativeKernels
from sparse_linear._gpu.kernels import current_stream_handle

LENGTHS = [3, 0, 2000, 40]


@pytest.fixture
def arguments():
    arguments = operands(batch_of(LENGTHS, 50), 24, "cuda")
    assert isinstance(kernels.kernels_for(arguments[1]), NativeKernels)
    return arguments


def assert_right(got, arguments):
    for result, answer in zip(got, expected(*arguments), strict=True):
        assert_equal(result, answer)


@pytest.mark.parametrize("sparse_grad", [False, True])
def test_a_side_stream(arguments, sparse_grad):
    x, *dense = arguments
    late = torch.zeros_like(x.values)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert current_stream_handle(x.device.index) == side.cuda_stream
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would run first, and see zeros
        got = computed(x.with_values(late.copy_(x.values)), *dense, sparse_grad=sparse_grad)
    side.synchronize()
    assert_right(got, arguments)


@pytest.mark.parametrize(("sparse_grad", "waits"), [(False, 0), (True, 1)])
def test_waits_for_the_device(arguments, sparse_grad, waits):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            computed(*arguments, sparse_grad=sparse_grad)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == waits


@pytest.mark.parametrize("is_first_use", [False, True])
def test_a_captured_graph_runs_other_batches(arguments, monkeypatch, is_first_use):
    x, *dense = arguments
    computed(*arguments)
    if is_first_use:
        monkeypatch.delitem(kernels.by_device, x.device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = computed(*arguments)
    other = batch_of(LENGTHS[::-1], 20)
    for name in ("offsets", "indices", "values"):
        getattr(x, name).copy_(getattr(other, name))
    graph.replay()
    assert_right(got, (x, *dense))


def test_every_device_while_the_first_is_current():
    for index in range(torch.cuda.device_count()):
        arguments = operands(batch_of(LENGTHS, 50), 24, torch.device("cuda", index))
        assert_right(computed(*arguments), arguments)
        assert torch.cuda.current_device() == 0


def test_pinned_batches(arguments):
    x, weight, bias, _ = arguments
    pinned = x.to("cpu").pin_memory()
    assert pinned.with_values(pinned.values).indices.is_pinned()
    want = expected(*arguments).out
    assert_equal(sl.addmm(bias, pinned.to("cuda", non_blocking=True), weight), want)
    assert_equal(sl.addmm(bias.cpu(), pinned, weight.cpu()), want)


@pytest.mark.slow
def test_a_cuda_weight_of_more_than_two_to_the_31_elements():
    features, width = 2**25 + 3, 64
    weight = torch.zeros((features, width), dtype=torch.bfloat16, device="cuda")
    weight[-1] = 2
    x = sl.SparseBatch([0, 1], [features - 1], [3.0], (1, features)).to("cuda", weight.dtype)
    got = computed(x, weight, weight[0], weight[-1:])
    assert_equal(got.out, torch.full((1, width), 6))
    assert_equal(got.of_weight[-2:], torch.tensor([[0], [6]]).expand(2, width))
    assert_equal(got.of_values, [4 * width])


def test_rows_deferred_on_a_side_stream_are_current_for_a_plain_read(defer_small_weights):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        twins = behind("cuda").train(2)
    twins.assert_same()
