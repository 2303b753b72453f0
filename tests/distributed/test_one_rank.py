"""A group of one rank, which is all that one GPU allows: NCCL there, and gloo on the CPU."""

import copy
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import batch_of
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import sparse_linear as sl
from sparse_linear._core import streams
from sparse_linear.distributed._join import _broadcast_state

FEATURES = 50
LENGTHS = [[3, 0, 4], [2], [], [5, 5], [], [], [1, 9], [4]]  # of the rows of each batch


@pytest.fixture
def rank_device(real_device, monkeypatch):
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    backend = "nccl" if real_device.type == "cuda" else "gloo"
    options = {"rank": 0, "world_size": 1, "timeout": timedelta(seconds=60)}
    dist.init_process_group(backend, store=dist.HashStore(), **options)
    yield real_device
    dist.destroy_process_group()


def model_of(sparse_grad):
    first = sl.SparseLinear(FEATURES, 8, sparse_grad=sparse_grad)
    return nn.Sequential(first, nn.Tanh(), nn.Linear(8, 2)).double()


def train(model, optimizer, device):
    """Each step adds up two batches, and exchanges only after the second."""
    torch.manual_seed(1)
    batches = [batch_of(lengths, FEATURES).to(device) for lengths in LENGTHS]
    for first, second in zip(batches[::2], batches[1::2], strict=True):
        optimizer.zero_grad()
        with getattr(model, "no_sync", nullcontext)():
            model(first).sin().sum().backward()
        model(second).sin().sum().backward()
        sl.optim.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


@pytest.mark.parametrize(
    ("name", "updates"),
    [("SGD", "dense"), ("Adagrad", "dense"), ("Adam", "lazy"), ("AdamW", "deferred")],
)
def test_exchanged_rows_train_as_on_the_cpu_alone(rank_device, defer_small_weights, name, updates):
    alone = model_of(sparse_grad=True)
    parallel = sl.distributed.DistributedDataParallel(copy.deepcopy(alone).to(rank_device))
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather:
        for model, device in ((alone, "cpu"), (parallel, rank_device)):
            kind = getattr(sl.optim, name)
            train(model, kind(model.parameters(), 0.05, weight_decay=0.1, updates=updates), device)
    assert {call.args[1].device for call in all_gather.call_args_list} == {rank_device}
    assert parallel.module[0].weight.grad.is_sparse
    assert_close(parallel.module.state_dict(), alone.state_dict(), check_device=False)


def test_dense_gradients_in_the_stock_wrapper(rank_device):
    alone = model_of(sparse_grad=False)
    parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(alone).to(rank_device))
    for model, device in ((alone, "cpu"), (parallel, rank_device)):
        train(model, torch.optim.AdamW(model.parameters(), 0.05), device)
    assert_close(parallel.module.state_dict(), alone.state_dict(), check_device=False)


def test_join_brings_nested_state_to_this_rank_s_device(monkeypatch):
    """As LBFGS's history is. The meta device stands for this rank's GPU."""
    with FakeTensorMode():
        remote = torch.empty(3, device="cuda:1")
    monkeypatch.setattr(remote, "to", lambda device: torch.empty(3, device=device))

    def receive(items, **_):
        items[0] = {"old_dirs": [remote], "ro": [torch.ones(())], "n_iter": 2}

    monkeypatch.setattr(dist, "broadcast_object_list", receive)
    states, parameter = {}, torch.empty(3, device="meta")
    _broadcast_state(states, parameter, 1, None)
    assert states[parameter]["old_dirs"][0].device == parameter.device
    assert states[parameter]["ro"][0].is_cpu


def test_the_exchange_refuses_to_be_captured(rank_device, monkeypatch):
    model = sl.distributed.DistributedDataParallel(model_of(True).to(rank_device))
    loss = model(batch_of([3, 1], FEATURES).to(rank_device)).sum()
    monkeypatch.setattr(streams, "is_capturing", lambda: True)
    # On a GPU the backward pass refuses first, since no optimizer of ours holds the weight.
    message = "only for an optimizer" if loss.is_cuda else "exchange of a sparse gradient cannot"
    with pytest.raises(RuntimeError, match=message):
        loss.backward()


def test_a_row_of_a_shard_s_own_tensor_is_caught_up(rank_device, defer_small_weights):
    layer = sl.SparseLinear(FEATURES, 4, device=rank_device)
    sl.distributed.shard(layer, dist.device_mesh.init_device_mesh(rank_device.type, (1,)))
    optimizer = sl.optim.AdamW(layer.parameters(), 0.1, updates="deferred")
    part = layer.weight._local_tensor
    for _ in range(2):
        optimizer.zero_grad()
        layer(sl.one_hot([1, 2], FEATURES).to(rank_device)).sum().backward()
        optimizer.step()
    with torch.no_grad():
        row = part[3].clone()
    assert optimizer.pending_steps(layer.weight) == 2
    optimizer.flush()
    assert torch.equal(row, part[3])
