"""What each of two or three ranks runs, with a part of a layer's weight."""

import copy
import functools
import itertools
import os
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from one_rank import FOLDER, RANK, RANKS, batch, model_of, run, train
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparse_linear as sl
from sparse_linear._deferred import costs
from sparse_linear.distributed import DistributedDataParallel, shard

EVERY_RANK = range(RANKS)
OPTIMIZERS = [
    *(
        functools.partial(kind, weight_decay=0.1, updates=updates)
        for kind in (functools.partial(sl.optim.SGD, momentum=0.9), sl.optim.AdamW)
        for updates in ("dense", "lazy", "deferred")
    ),
    functools.partial(sl.optim.Adam, amsgrad=True),
    sl.optim.Adagrad,
    functools.partial(sl.optim.Adagrad, rowwise=True),
    functools.partial(sl.optim.Adagrad, rowwise=True, weight_decay=0.1),
    functools.partial(sl.optim.FTRL, l1=0.01),
]
costs.most_touched_rows = lambda *_: float("inf")


@functools.cache
def mesh():
    return init_device_mesh("cpu", (RANKS,))


def sharded(model, dim, **options):
    shard(model[0], mesh(), dim)
    return DistributedDataParallel(model, **options)


def whole(model):
    state = getattr(model, "module", model).state_dict()
    return {key: t.full_tensor() if isinstance(t, DTensor) else t for key, t in state.items()}


def factored_gradients_with_pytorchs_clipping():
    for dim in (0, 1):
        alone, parallel = model_of(0, sparse_grad=False), model_of(0, sparse_grad=False)
        parallel = sharded(parallel, dim)
        for model, ranks in ((alone, EVERY_RANK), (parallel, [RANK])):
            optimizer = sl.optim.AdamW(model.parameters(), 0.05, updates="deferred")
            scaler = torch.amp.GradScaler("cpu")
            for step in range(6):
                optimizer.zero_grad(set_to_none=step % 2 == 0)
                for part in (step, step + 6):
                    loss = sum(model(batch(part, rank)).sin().sum() for rank in ranks)
                    scaler.scale(loss / len(ranks)).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                nn.utils.clip_grad_value_(model.parameters(), 0.05)
                scaler.step(optimizer), scaler.update()
        weight = parallel.module[0].weight
        assert optimizer.pending_steps(weight) > 1
        assert not weight.grad.to_local().is_written_out()
        assert_close(whole(parallel), whole(alone))


def outputs_and_gradients():
    sizes = [(50, 8), (7, 7), (2, 1), (4, 0)]  # some leave a rank nothing
    for dim, (features, width), sparse_grad in itertools.product((0, 1), sizes, (False, True)):
        alone, layer = (model_of(seed, features, width, sparse_grad)[0] for seed in (0, RANK))
        assert shard(layer, mesh(), dim) is layer
        assert layer.weight.placements == (Shard(dim),)
        for step in (0, 2, 6):
            results = []
            for rank in EVERY_RANK:
                x = batch(step, rank, features).to(torch.float64)
                x = x.with_values(x.values.cumsum(0).requires_grad_(rank != 1))
                for model in (alone, layer) if rank == RANK else (alone,):
                    out = model(x)
                    out.sin().sum().backward()
                    results += [(out, x.values.grad)] if rank == RANK else []
                    x.values.grad = None
            assert_close(*results)
        assert_close(layer.weight.grad.full_tensor() * RANKS, alone.weight.grad.to_dense())
        with torch.no_grad():
            assert layer.weight.grad.to_local().is_sparse == sparse_grad


def other_inputs_and_types():
    torch.manual_seed(RANK)
    dense = torch.randint(-3, 4, (2, 1 + RANK, 50)).double().relu()
    for dim, dtype in itertools.product((0, 1), (torch.float64, torch.float16, torch.bfloat16)):
        alone, layer = (model_of(0, dtype=dtype)[0] for _ in range(2))
        for parameter in (*alone.parameters(), *layer.parameters()):
            parameter.data.mul_(2000).round_()  # sums are exact, but only in float32
        shard(layer, mesh(), dim)
        for x in (dense, dense.to_sparse(), sl.as_batch(dense[0]).to_scipy(), dense[0, 0]):
            out = layer(x)
            assert torch.equal(out, alone(sl.as_batch(x)))
            out.sum().backward()
        assert layer.weight.grad.to_local().is_sparse
    alone, layer = model_of(0)[0], shard(model_of(0)[0], mesh())
    compiled = torch.compile(layer, backend="eager")
    dense.requires_grad_()
    assert_close(
        *(torch.autograd.grad(each(dense).sin().sum(), dense) for each in (compiled, alone))
    )
    with torch.autocast("cpu"):
        assert layer.float()(dense).dtype == torch.bfloat16


def every_optimizer():
    cases = [*itertools.product(OPTIMIZERS, [True]), *((kind, False) for kind in OPTIMIZERS[-6:])]
    norms = itertools.cycle([2, torch.inf, 1])
    for dim, (kind, sparse_grad) in itertools.product((0, 1), cases):
        alone, parallel = (
            model_of(0, 50, 4, sparse_grad),
            sharded(model_of(0, 50, 4, sparse_grad), dim),
        )
        norm_type, pending = next(norms), []
        for model, ranks in ((alone, EVERY_RANK), (parallel, [RANK])):
            train(model, optimizer := kind(model.parameters(), 0.05), ranks, norm_type=norm_type)
            pending.append(optimizer.pending_steps(next(model.parameters())))
        assert pending[0] == pending[1]
        assert_close(whole(parallel), alone.state_dict())


def every_read_sees_the_deferred_steps():
    def without_grad(layer):
        with torch.no_grad():
            return layer.weight.to_local()

    reads = [
        lambda layer: layer.weight.to_local(),
        without_grad,
        lambda layer: (layer.weight * 1).to_local(),
        lambda layer: layer.weight.data.to_local(),
        lambda layer: copy.deepcopy(layer).weight.to_local(),
        lambda layer: layer.float().weight.to_local(),
        lambda layer: torch.stack([layer.weight]).to_local(),
        lambda layer: torch.zeros_like(layer.weight).add_(layer.weight).to_local(),
        lambda layer: layer.saved["weight"].to_local(),
    ]
    for read in reads:
        results = []
        for updates in ("deferred", "dense"):
            layer = shard(model_of(0)[0], mesh())
            layer.saved = layer.state_dict() if read is reads[-1] else None
            optimizer = sl.optim.SGD([layer.weight], 0.05, 0.9, weight_decay=0.1, updates=updates)
            train(layer, optimizer, [RANK])
            assert (optimizer.pending_steps(layer.weight) > 0) == (updates == "deferred")
            results.append(read(layer).detach() * 1)
        assert_close(*results)


def the_sparse_gradient():
    alone, layer = (model_of(0)[0] for _ in range(2))
    shard(layer, mesh())
    for model, ranks in ((alone, EVERY_RANK), (layer, [RANK])):
        for keeps in (False, True):
            model.zero_grad(set_to_none=False)
            hook = model.weight.register_hook([].append if keeps else lambda _: None)
            for rank in ranks:
                out = checkpoint(model, batch(0, rank), use_reentrant=False)
                ((out.sin().sum() + model(batch(1, rank)).sum()) / len(ranks)).backward()
            hook.remove()
        model.weight.grad /= 2
        sl.optim.clip_grad_value_([model.weight], 0.3)
    assert layer.weight.grad.to_local().is_sparse
    assert_close(layer.weight.grad.full_tensor(), alone.weight.grad.to_dense())
    with pytest.raises(TypeError, match="cannot change the sparse gradient"):
        layer.weight.grad.clamp_(0, 1)


def only_entries_and_activations_travel():
    layer, x = (
        shard(model_of(0, 90_000, 64)[0], mesh()),
        sl.multi_hot([range(0, 90_000, 90)], 90_000),
    )
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent:
        layer(x).sum().backward()
    assert 0 < sum(call.args[1].numel() for call in sent.call_args_list) < 2 * x.nnz + 500


def from_the_meta_device():
    for dim, width in ((0, 6), (1, 6), (0, 600)):
        torch.manual_seed(0 if dim else RANK)
        layer = sl.SparseLinear(600, width, device="meta", sparse_grad=True)
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            shard(layer, mesh(), dim)
        assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 600 * width * 4
        for _ in range(2):
            weight = layer.weight.full_tensor()
            assert len(weight.unique()) > 0.9 * weight.numel()
            assert 0.99 < weight.abs().max() * 600**0.5 <= 1.0001
            assert_close(layer(sl.one_hot([5], 600))[0], weight[5] + layer.bias)
            layer.to_empty(device="cpu").reset_parameters()


CHECKPOINTS = list(itertools.product((0, 1), (torch.float64, torch.bfloat16), (5, 8, 10)))


def resumed(model, kind, folder):
    optimizer = OPTIMIZERS[kind](model.parameters(), 0.05)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    optimizer.kept = state  # as a script's variable would be
    return optimizer


def tables_train_as_one_process_does():
    for dim, is_sparse in itertools.product((0, 1, None), (False, True)):
        torch.manual_seed(0)
        whole_tables = [nn.Embedding(25, 4, 20), nn.EmbeddingBag(25, 4, padding_idx=3)]
        tables = [sl.convert(copy.deepcopy(table)) for table in whole_tables]
        for table, stock in zip(tables, whole_tables, strict=True):
            table.sparse = is_sparse
            model = DistributedDataParallel(table) if dim is None else shard(table, mesh(), dim)
            ours = sl.optim.SGD(model.parameters(), 0.1, 0.9, updates="deferred")
            theirs = torch.optim.SGD(stock.parameters(), 0.1, 0.9)
            for ids in torch.randint(25, (4, RANKS, 3, 2)):
                ours.zero_grad(), theirs.zero_grad()
                model(ids[RANK]).mul_(1).sin().sum().backward()
                (stock(ids.flatten(0, 1)).sin().sum() / RANKS).backward()
                ours.step(), theirs.step()
            assert ours.pending_steps(table.weight) == 4
            assert_close(table.weight if dim is None else table.weight.full_tensor(), stock.weight)
            with pytest.raises((ValueError, RuntimeError), match=r"sharded|still holds"):
                sl.resize(table, 30)
    bags = shard(sl.EmbeddingBag(25, 4, padding_idx=0), mesh())
    with pytest.raises((ValueError, RuntimeError), match=r"start at 0|rank 1"):
        bags(torch.tensor([1, 2]), torch.tensor([int(RANK == 1)]))
    weight = shard(sl.Embedding(25, 4, 20, device="meta"), mesh()).weight.full_tensor()
    assert (weight == 0).all(1).nonzero().tolist() == [[20]]


def checkpoints_resume_exactly():
    warnings.filterwarnings("ignore", "deferral is off .* torch.bfloat16")
    for dim, dtype, kind in CHECKPOINTS:
        folder = FOLDER / f"{RANKS} {dim} {dtype} {kind}"
        first, second = (sharded(model_of(seed, dtype=dtype), dim) for seed in (0, 1))
        train(first, optimizer := OPTIMIZERS[kind](first.parameters(), 0.05), [RANK])
        state = dict(zip(("model", "optimizer"), get_state_dict(first, optimizer), strict=True))
        dcp.save(state, checkpoint_id=folder)
        train(first, optimizer, [RANK])
        train(second, resumed(second, kind, folder), [RANK])
        assert_close(whole(first), whole(second), rtol=0, atol=0)


def checkpoints_of_two_ranks_load_anywhere():
    for dim, dtype, kind in (case for case in CHECKPOINTS if case[1] == torch.float64):
        alone, parallel = model_of(2, dtype=dtype), sharded(model_of(3, dtype=dtype), 1 - dim)
        for model, ranks in ((alone, EVERY_RANK), (parallel, [RANK])):
            train(model, resumed(model, kind, FOLDER / f"2 {dim} {dtype} {kind}"), ranks)
        want = model_of(0, dtype=dtype)
        optimizer = OPTIMIZERS[kind](want.parameters(), 0.05)
        for ranks in ([0, 1], EVERY_RANK):
            train(want, optimizer, ranks)
        assert_close([whole(parallel), alone.state_dict()], [want.state_dict()] * 2)


class Mixed(nn.ModuleList):
    def forward(self, x):
        out = self[0](x)
        return out + self[1](x) if len(x) % 2 else out


def beside_layers_that_some_ranks_do_not_use():
    alone, model = (Mixed(model_of(seed) for seed in (0, 1)) for _ in range(2))
    shard(model[0][0], mesh())
    parallel = DistributedDataParallel(model, find_unused_parameters=True)
    for model, ranks in ((alone, EVERY_RANK), (parallel, [RANK])):
        train(model, OPTIMIZERS[5](model.parameters(), 0.05), ranks)
    assert_close(whole(parallel), alone.state_dict())


class Shuffled(nn.ModuleList):
    """Ranks call the parts in different orders, and one may skip a part."""

    skips = recomputes = False

    def forward(self, x, rank):
        def second(scale):
            return self[1](x) * scale

        one = torch.ones((), dtype=torch.float64, requires_grad=True)
        calls = [lambda: self[0](x)]
        if not (self.skips and rank == 1):
            calls += [lambda: checkpoint(second, one, use_reentrant=True)] * self.recomputes
            calls += [lambda: second(one)]
        return sum(call() for call in (calls[::-1] if rank % 2 == self.skips else calls))


def collectives_have_one_order_across_groups():
    for options, skips, recomputes in [
        ({"find_unused_parameters": True}, True, False),
        ({"static_graph": True}, True, False),
        ({"gradient_as_bucket_view": True}, False, False),
        ({}, False, True),
    ]:
        alone, model = (Shuffled(model_of(seed) for seed in (0, 1)) for _ in range(2))
        shard(model[0][0], mesh())
        parallel = DistributedDataParallel(model, bucket_cap_mb=1e-5, **options)
        for each in (alone, model):
            each.skips, each.recomputes = skips, recomputes
        for each, ranks in ((alone, EVERY_RANK), (parallel, [RANK])):
            optimizer = sl.optim.AdamW(each.parameters(), 0.05)
            with torch.profiler.profile(acc_events=True) as profile:  # it sees the reducer's too
                for step in range(3):
                    optimizer.zero_grad()
                    losses = (each(batch(step, rank), rank).sin().sum() for rank in ranks)
                    (sum(losses) / len(ranks)).backward()
                    optimizer.step()
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        orders = [[event.name for event in events if event.name.startswith("c10d::")]] * RANKS
        dist.all_gather_object(orders, orders[0])
        assert {"c10d::allreduce_", "c10d::alltoall_base_"} <= set(orders[0])
        assert orders == orders[:1] * RANKS
        assert_close(whole(parallel), alone.state_dict())
    parallel = copy.deepcopy(sharded(model_of(0), 0))
    torch.autograd.grad(parallel(batch(0, RANK)).sum(), parallel.module[2].bias)
    assert all(parameter.grad is None for parameter in parallel.parameters())
    parallel(batch(0, RANK)).sum().backward()
    rows = sum(len(batch(0, rank)) for rank in EVERY_RANK)
    assert parallel.module[2].bias.grad.tolist() == pytest.approx([rows / RANKS] * 2)


def misuse_is_refused():
    layer = model_of(0)[0]
    for arguments, error, message in [
        ((nn.Linear(2, 2), mesh()), TypeError, "only a SparseLinear"),
        ((layer, dist.group.WORLD), TypeError, "must be a DeviceMesh"),
        ((layer, init_device_mesh("cpu", (RANKS, 1))), ValueError, "one dimension"),
        ((layer, mesh(), 2), ValueError, "dim must be"),
        ((layer, mesh(), RANK % 2), ValueError, "but rank . shards"),
    ]:
        with pytest.raises(error, match=message):
            shard(*arguments)
    optimizer = sl.optim.SGD(layer.parameters()) if RANK == 1 else None
    with pytest.raises(ValueError, match="an optimizer has"):
        shard(layer, mesh())
    del optimizer
    early = sl.SparseLinear(layer.in_features, 3)
    optimizer, wrapper = torch.optim.SGD(early.parameters()), DistributedDataParallel(early)
    tied = nn.ParameterList([early.weight])
    shard(early, mesh())
    for use in (optimizer.step, tied[0].sum().backward, lambda: wrapper(batch(0, 0))):
        with pytest.raises(ValueError, match=r"has replaced this weight|after it was wrapped"):
            use()
    with pytest.warns(UserWarning, match="sl.distributed.shard"), pytest.raises(RuntimeError):
        sl.addmm(None, batch(0, 0), distribute_tensor(layer.weight, mesh(), [Shard(0)]))
    shard(layer, mesh())
    with pytest.raises(ValueError, match="sharded already"):
        shard(layer, mesh())
    with pytest.raises(ValueError, match="batches with no rows"):
        Join([DistributedDataParallel(layer)])
    for copied in (sl.SparseLinear.to_linear, sl.QuantizedSparseLinear.from_float):
        with pytest.raises(TypeError, match="this layer is sharded"):
            copied(layer)
    with pytest.raises(RuntimeError):
        nn.parallel.DistributedDataParallel(layer)


def ranks_out_of_step_all_raise_and_can_go_on():
    alone, layer, other = model_of(0)[0], *(shard(model_of(0)[0], mesh()) for _ in range(2))
    altered = batch(0, 0)
    altered.indices[0] = 50
    for bad, error in ((batch(0, 0, 49), ValueError), (altered, IndexError), (None, TypeError)):
        with (
            pytest.raises(error) if RANK == 1 else pytest.raises(RuntimeError, match="rank 1 gave")
        ):
            layer(bad if RANK == 1 else batch(0, 0))
    with pytest.raises(RuntimeError, match="in inference"), torch.set_grad_enabled(RANK == 0):
        layer(batch(0, 0))
    out = layer(batch(0, RANK))
    assert_close(out, alone(batch(0, RANK)))
    with pytest.raises(RuntimeError, match="another call or layer"):
        out.sum().backward() if RANK == 0 else other(batch(0, 0))


def a_rank_that_stalls_or_dies():
    group = dist.new_group(timeout=timedelta(seconds=3))
    stalled, dead = (
        shard(model_of(0)[0], each) for each in (DeviceMesh.from_group(group, "cpu"), mesh())
    )
    if RANK != 1:
        with pytest.raises(RuntimeError, match=r"Timed out|timeout|by peer"):
            stalled(batch(0, 0))
    dist.barrier()
    if RANK == 1:
        print("passed a_rank_that_stalls_or_dies", flush=True)
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"by peer|Broken pipe"):
        dead(batch(0, 0))


run(globals())
