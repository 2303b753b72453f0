"""What each of two ranks runs, with a copy of the whole model."""

import copy
import functools
import itertools
import os
import warnings
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from one_rank import FOLDER, RANK, assert_replicas_equal, batch, deferring, model_of, run, train
from torch import nn
from torch.nn.parallel import DistributedDataParallel as StockParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparse_linear as sl
from sparse_linear.distributed import DistributedDataParallel


def factored_gradients():
    """With no flag, for our optimizers and for PyTorch's, and in PyTorch's wrapper too."""
    kinds = [
        *(functools.partial(sl.optim.AdamW, updates=mode) for mode in ("deferred", "lazy")),
        torch.optim.AdamW,
    ]
    options = [{}, {"find_unused_parameters": True}, None]
    for kind, option, width in itertools.product(kinds, options, (8, 40)):
        alone, model = (model_of(0, 20_000, width, sparse_grad=False) for _ in range(2))
        wrapper = StockParallel if option is None else DistributedDataParallel
        parallel = wrapper(model, **option or {})
        for each, ranks in ((alone, [0, 1]), (parallel, [RANK])):
            train(each, optimizer := kind(each.parameters(), 0.05), ranks, 20_000)
        if kind is kinds[0]:
            assert optimizer.pending_steps(model[0].weight) > 0
        if option is not None and kind is not kinds[2]:
            assert not model[0].weight.grad.is_written_out()
        assert_close(model.state_dict(), alone.state_dict())
        assert_replicas_equal(parallel)


def factors_are_sent_only_when_smaller():
    layer = sl.SparseLinear(1000, 64, bias=False)
    parallel, optimizer = DistributedDataParallel(layer), sl.optim.SGD(layer.parameters())
    for ids, rows_sent in ((torch.arange(90).view(3, 30), 3), (torch.zeros(50, 1).long(), 1)):
        optimizer.zero_grad()
        parallel(x := sl.multi_hot(ids, 1000)).sum().backward()
        assert len(layer.weight.grad.terms.factors[0].upstream) == 2 * rows_sent
        assert_close(layer.weight.grad[:, 0], x.to_dense().sum(0).float())


def every_optimizer():
    for name in ("SGD", "Adagrad", "Adam", "AdamW"):
        for updates in ("dense", "lazy", "deferred"):
            alone, parallel = model_of(0), DistributedDataParallel(model_of(RANK))
            for model, ranks in ((alone, [0, 1]), (parallel, [RANK])):
                kind = getattr(sl.optim, name)
                train(
                    model, kind(model.parameters(), 0.05, weight_decay=0.1, updates=updates), ranks
                )
            assert_close(parallel.module.state_dict(), alone.state_dict())
            assert_replicas_equal(parallel)
    assert list(parallel.state_dict()) == [f"module.{key}" for key in alone.state_dict()]


class Autoencoder(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        torch.manual_seed(0)
        self.first = sl.SparseLinear(200_000, 2, dtype=torch.float64, sparse_grad=True)
        self.head = sl.SampledLinear(2, 200_000, dtype=torch.float64, sparse_grad=True)
        if is_tied:
            self.head.weight = self.first.weight

    def forward(self, step, rank):
        x = batch(step, rank, 200_000)
        torch.manual_seed(2 * step + rank)
        negatives = None if (step, rank) == (3, 0) else 20  # one dense gradient among the sparse
        return self.head.cross_entropy(self.first(x), x, negatives=negatives, reduction="sum")


def an_output_layer():
    for is_tied in (False, True):
        alone, parallel = Autoencoder(is_tied), DistributedDataParallel(Autoencoder(is_tied))
        for model, ranks in ((alone, [0, 1]), (parallel, [RANK])):
            optimizer = sl.optim.AdamW(model.parameters(), 0.05, updates="deferred")
            for step in range(9):
                optimizer.zero_grad()
                (sum(model(step, rank) for rank in ranks) / len(ranks)).backward()
                sl.optim.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
        assert all(optimizer.pending_steps(p) > 1 for p in parallel.module.head.parameters())
        assert_close(parallel.module.state_dict(), alone.state_dict())
        assert_replicas_equal(parallel)
    with pytest.raises(TypeError, match=r"Use sl\.distributed\.DistributedDataParallel"):
        StockParallel(sl.SampledLinear(2, 50, sparse_grad=True))(torch.ones(3, 2), batch(0, 0))


def copies_and_hooks():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    parallel, seen = copy.deepcopy(DistributedDataParallel(model_of(0))), []
    parallel.register_comm_hook(
        None, lambda _, b: seen.append(b.buffer()) or allreduce_hook(None, b)
    )
    train(parallel, sl.optim.SGD(parallel.parameters(), 0.1), [RANK])
    assert {buffer.layout for buffer in seen} == {torch.strided}
    assert_replicas_equal(parallel)


def deferred_while_one_rank_evaluates_and_saves():
    model = model_of(0, 20_000, 16, dtype=torch.float32)
    parallel = DistributedDataParallel(model)
    optimizer = sl.optim.AdamW(model.parameters(), 0.01, updates="deferred")
    interruptions = {
        37: lambda: model(batch(0, 0, 20_000)),
        111: model.state_dict,
        160: optimizer.state_dict,
    }
    for step in range(600):
        optimizer.zero_grad()
        parallel(batch(step, RANK, 20_000)).sin().sum().backward()
        optimizer.step()
        assert optimizer.pending_steps(model[0].weight) > 0
        if RANK == 0 and step % 250 in interruptions:
            interruptions[step % 250]()
    assert_replicas_equal(model)


def deferred_while_one_rank_has_a_view_and_then_a_habit():
    model = model_of(0, 20_000, 16, dtype=torch.float32)
    parallel, weight = DistributedDataParallel(model), model[0].weight
    optimizer = sl.optim.AdamW(model.parameters(), 0.01, updates="deferred")
    pending, views = [], []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step in range(120):
            optimizer.zero_grad()
            parallel(batch(step, RANK, 20_000)).sin().sum().backward()
            optimizer.step()
            pending.append(optimizer.pending_steps(weight))
            if RANK == 0 and step == 10:
                views.append(weight[:5])
            if step == 30:
                views.clear()
            if RANK == 1 and 60 <= step < 90:
                weight.norm()
    is_on = [pending[step] > 1 for step in (9, 29, 59, 89, 119)]  # a try leaves 1
    assert is_on == [True, False] * 2 + [True]
    assert ["deferral is off" in str(warning.message) for warning in caught] == [True]
    assert_replicas_equal(model)


def collectives_on_a_deferred_weight():
    def ones():
        return torch.ones(20_000, 16)

    collectives = [
        lambda w, out: dist.all_reduce(w),
        lambda w, out: dist.broadcast(w, 1),
        lambda w, out: dist.all_gather([w, out], ones()),
        lambda w, out: dist.gather(ones(), [w, out] if RANK == 0 else None),
        lambda w, out: dist.scatter(out, [w, w] if RANK == 0 else None),
        lambda w, out: dist.reduce_scatter(out, [w, w]),
    ]
    for collective in collectives:
        results = []
        for updates in ("deferred", "dense"):
            layer, out = model_of(0, 20_000, 16, dtype=torch.float32)[0], ones()
            optimizer = sl.optim.AdamW(layer.parameters(), 0.1, weight_decay=1, updates=updates)
            layer(batch(0, RANK, 20_000)).sum().backward()
            optimizer.step()
            assert optimizer.pending_steps(layer.weight) == (updates == "deferred")
            with torch.no_grad():
                collective(layer.weight, out)
            results.append((layer.weight, out))
        assert_close(*results)


def stock_wrapper():
    alone, parallel = (
        model_of(0, sparse_grad=False),
        StockParallel(model_of(RANK, sparse_grad=False)),
    )
    for model, ranks in ((alone, [0, 1]), (parallel, [RANK])):
        train(model, torch.optim.AdamW(model.parameters(), 0.05), ranks)
    assert_close(parallel.module.state_dict(), alone.state_dict())
    with pytest.raises(TypeError, match=r"Use sl\.distributed\.DistributedDataParallel"):
        StockParallel(model_of(0))(batch(0, RANK))


def sharding_with_a_checkpoint():
    from torch.distributed import checkpoint as dcp
    from torch.distributed import device_mesh, fsdp

    mesh = device_mesh.init_device_mesh("cpu", (2,))
    for width in (8, 50):  # a square layer has a marker too
        alone, sharded, restored = (model_of(seed, 50, width, False) for seed in (0, 0, 1))
        for model in (sharded, restored):
            fsdp.fully_shard(model[0], mesh=mesh)
            fsdp.fully_shard(model, mesh=mesh)
        for kind in (torch.optim.AdamW, sl.optim.AdamW):
            for model, ranks in ((alone, [0, 1]), (sharded, [RANK])):
                train(model, kind(model.parameters(), 0.05), ranks)
        dcp.save(sharded.state_dict(), checkpoint_id=FOLDER / str(width))
        dcp.load(state := restored.state_dict(), checkpoint_id=FOLDER / str(width))
        restored.load_state_dict(state)
        assert_close([p.full_tensor() for p in restored.parameters()], list(alone.parameters()))


def zero_redundancy():
    from torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook import hook_with_zero_step
    from torch.distributed.optim import ZeroRedundancyOptimizer

    for as_views in (False, True):
        alone, parallel = model_of(0, 20_000), DistributedDataParallel(model_of(0, 20_000))
        options = {"lr": 0.05, "weight_decay": 0.1, "updates": "deferred"}
        zero = ZeroRedundancyOptimizer(
            parallel.parameters(), sl.optim.AdamW, parameters_as_bucket_view=as_views, **options
        )
        train(
            alone,
            sl.optim.AdamW(alone.parameters(), 0.05, weight_decay=0.1),
            [0, 1],
            features=20_000,
        )
        with warnings.catch_warnings(action="ignore"):  # it reads the whole weight on every step
            train(parallel, zero, [RANK], features=20_000)
        assert_close(parallel.module.state_dict(), alone.state_dict())
        assert_replicas_equal(parallel)

    def overlapped(state, bucket):
        raise AssertionError

    overlapped.__module__ = hook_with_zero_step.__module__  # the real one needs NCCL
    with pytest.raises(ValueError, match="would leave out the weights"):
        parallel.register_comm_hook(None, overlapped)


class Recomputed(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.inner, self.is_reentrant = Autoencoder(False), is_reentrant

    def forward(self, step, rank):
        def loss(scale):
            return self.inner(step, rank) * scale

        scale = torch.ones((), dtype=torch.float64, requires_grad=True)
        return checkpoint(loss, scale, use_reentrant=self.is_reentrant)


def activation_checkpointing():
    pending = []
    for is_reentrant in (False, True):
        alone, parallel = Autoencoder(False), DistributedDataParallel(Recomputed(is_reentrant))
        for model, ranks in ((alone, [0, 1]), (parallel, [RANK])):
            optimizer = deferring(model)
            for step in range(4, 12):
                optimizer.zero_grad()
                (sum(model(step, rank) for rank in ranks) / len(ranks)).backward()
                optimizer.step()
            pending.append([optimizer.pending_steps(p) for p in model.parameters()])
        assert pending[-1] == pending[-2]
        assert pending[-1][0] > 1
        assert_close(parallel.module.inner.state_dict(), alone.state_dict())
        assert_replicas_equal(parallel)


class Branches(nn.ModuleList):
    """On some steps a branch is used by one rank, and on some by none."""

    def forward(self, step, rank):
        return self[(step // 2 + rank * step) % 3](batch(step, rank, 20_000)).sin().sum()


def unused_layers():
    alone, model = (
        Branches(model_of(seed, 20_000, sparse_grad=seed == 0) for seed in range(3))
        for _ in range(2)
    )
    parallel = DistributedDataParallel(model, find_unused_parameters=True)
    for model, ranks in ((alone, [0, 1]), (parallel, [RANK])):
        optimizer = deferring(model)
        for step in range(0, 18, 2):
            with getattr(model, "no_sync", nullcontext)():
                loss = sum(model(step, rank) for rank in ranks) / len(ranks)
                optimizer.zero_grad()
                loss.backward()
            (sum(model(step + step % 4 // 2, rank) for rank in ranks) / len(ranks)).backward()
            optimizer.step()
    assert_close(parallel.module.state_dict(), alone.state_dict())
    assert_replicas_equal(parallel)
    parallel.zero_grad()
    torch.autograd.grad(parallel(0, RANK), parallel.module[0][2].bias)
    assert all(parameter.grad is None for parameter in parallel.parameters())


def a_bad_batch():
    parallel = DistributedDataParallel(
        model_of(0), process_group=dist.new_group(timeout=timedelta(seconds=3))
    )
    if RANK == 1:
        with pytest.raises(ValueError, match="has 49 features"):
            parallel(batch(0, 1, features=49))
    else:
        with pytest.raises(RuntimeError, match=r"Timed out|timeout"):
            parallel(batch(0, 0)).sum().backward()
    dist.barrier()


def a_rank_that_dies():
    parallel = DistributedDataParallel(model_of(0))
    if RANK == 1:
        print("passed a_rank_that_dies", flush=True)
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"by peer|Broken pipe"):
        parallel(batch(0, 0)).sum().backward()


run(globals())
