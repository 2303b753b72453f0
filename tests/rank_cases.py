"""What each of two ranks runs for test_distributed.py. Usage: rank_cases.py RANK FOLDER CASE..."""

import copy
import os
import sys
import warnings
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import assert_equal
from torch import nn
from torch.nn.parallel import DistributedDataParallel as StockParallel
from torch.testing import assert_close

import sparse_linear as sl
from sparse_linear.distributed import DistributedDataParallel

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])


def model_of(seed, features=50, width=8, sparse_grad=True, dtype=torch.float64):
    torch.manual_seed(seed)
    first = sl.SparseLinear(features, width, dtype=dtype, sparse_grad=sparse_grad)
    return nn.Sequential(first, nn.Tanh(), nn.Linear(width, 2, dtype=dtype))


def batch(step, rank, features=50):
    """On some steps one rank has no rows, and on some neither has."""
    rows = 0 if step % 7 == 6 or (step + rank) % 3 == 2 else 3 + rank
    random = torch.Generator().manual_seed(2 * step + rank)
    return sl.multi_hot((torch.rand(rows, 4, generator=random) ** 3 * features).long(), features)


def train(model, optimizer, ranks, clip=True):
    for step in range(0, 14, 2):
        optimizer.zero_grad()
        for part in (step, step + 1):
            with getattr(model, "no_sync", nullcontext)() if part == step else nullcontext():
                (sum(model(batch(part, r)).sin().sum() for r in ranks) / len(ranks)).backward()
        if clip:
            sl.optim.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def assert_replicas_equal(model):
    for tensor in model.state_dict().values():
        first = tensor.clone()
        dist.broadcast(first, 0)
        assert_equal(tensor, first)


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
    for step in range(2000):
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
    assert [pending[step] > 0 for step in (9, 29, 59, 89, 119)] == [True, False] * 2 + [True]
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
    from torch.distributed import checkpoint, device_mesh, fsdp

    mesh = device_mesh.init_device_mesh("cpu", (2,))
    for width in (8, 50):  # a square layer has a marker too
        alone, sharded, restored = (model_of(seed, 50, width, False) for seed in (0, 0, 1))
        for model in (sharded, restored):
            fsdp.fully_shard(model[0], mesh=mesh)
            fsdp.fully_shard(model, mesh=mesh)
        for model, ranks in ((alone, [0, 1]), (sharded, [RANK])):
            train(model, torch.optim.AdamW(model.parameters(), 0.05), ranks, clip=False)
        checkpoint.save(sharded.state_dict(), checkpoint_id=FOLDER / str(width))
        checkpoint.load(state := restored.state_dict(), checkpoint_id=FOLDER / str(width))
        restored.load_state_dict(state)
        assert_close([p.full_tensor() for p in restored.parameters()], list(alone.parameters()))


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


if __name__ == "__main__":
    torch.set_num_threads(1)
    options = {"rank": RANK, "world_size": 2, "timeout": timedelta(seconds=90)}
    dist.init_process_group("gloo", f"file://{FOLDER}/store", **options)
    for case in sys.argv[3:]:
        globals()[case]()
        print("passed", case, flush=True)
    os._exit(0)  # the group is broken by now
