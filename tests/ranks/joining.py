"""What each of two ranks runs inside a Join, when one has more batches than the other."""

import functools
import gc
from contextlib import nullcontext

import pytest
import torch
from one_rank import RANK, assert_replicas_equal, batch, deferring, model_of, run, train
from torch.distributed.algorithms.join import Join
from torch.optim import lr_scheduler
from torch.testing import assert_close

import sparse_linear as sl
from sparse_linear.distributed import DistributedDataParallel


def uneven_inputs_over_two_epochs():
    for divides_by_all in (True, False):
        alone, model = (model_of(0, 20_000, sparse_grad=divides_by_all) for _ in range(2))
        parallel = DistributedDataParallel(model)
        of_one, of_each = deferring(alone), deferring(parallel)
        for lengths in ([3, 7], [6, 2]):
            for step in range(max(lengths)):
                ranks = [rank for rank in (0, 1) if step < lengths[rank]]
                of_one.zero_grad()
                loss = sum(alone(batch(step, rank, 20_000)).sin().sum() for rank in ranks)
                (loss / (2 if divides_by_all else len(ranks))).backward()
                of_one.step()
            with Join([parallel], divide_by_initial_world_size=divides_by_all):
                for step in range(lengths[RANK]):
                    of_each.zero_grad()
                    parallel(batch(step, RANK, 20_000)).sin().sum().backward()
                    of_each.step()
                assert of_each.pending_steps(parallel.module[0].weight) > 0
            assert_close(parallel.module.state_dict(), alone.state_dict())
            assert_replicas_equal(parallel)
    parallel = DistributedDataParallel(model_of(0))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="joined before its second backward"):
            parallel.join_hook().main_hook()
        parallel(batch(0, RANK)).sum().backward()


def scheduled(model, kind, schedule, is_per_step, lengths_of_epochs):
    """`model` is a wrapper, or else one process does the work of both ranks."""
    optimizer = kind(model.parameters())
    scheduler, scaler = schedule(optimizer), torch.amp.GradScaler("cpu", growth_interval=3)
    is_parallel = isinstance(model, DistributedDataParallel)
    for lengths in lengths_of_epochs:
        with Join([model]) if is_parallel else nullcontext():
            for step in range(lengths[RANK] if is_parallel else max(lengths)):
                ranks = [RANK] if is_parallel else [r for r in (0, 1) if step < lengths[r]]
                loss = sum(model(batch(step, rank)).sin().sum() for rank in ranks)
                optimizer.zero_grad()
                scaler.scale(loss if is_parallel else loss / 2).backward()
                scaler.step(optimizer)
                scaler.update()
                if is_per_step:
                    scheduler.step()
        if not is_per_step:
            scheduler.step()


def uneven_inputs_with_a_scheduler():
    def chained(optimizer):
        parts = [lr_scheduler.StepLR(optimizer, size, 0.8) for size in (2, 3)]
        return lr_scheduler.ChainedScheduler(parts)

    gc.freeze()  # each Join searches what is not frozen
    for kind, schedule, is_per_step in [
        (sl.optim.AdamW, lambda o: lr_scheduler.OneCycleLR(o, 0.1, 20), True),
        (sl.optim.AdamW, lambda o: lr_scheduler.ExponentialLR(o, 0.5), False),
        (sl.optim.FTRL, lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step), True),
        (lambda p: torch.optim.SGD(p, torch.tensor(0.1), 0.9), chained, True),
    ]:
        alone, parallel = model_of(0), DistributedDataParallel(model_of(0))
        for model in (alone, parallel):
            scheduled(model, kind, schedule, is_per_step, [[2, 7], [6, 1], [3, 3]])
        assert_close(parallel.module.state_dict(), alone.state_dict())
        assert_replicas_equal(parallel)


def join_writes_the_state_in_place():
    """A captured step goes on reading the tensors that it was captured with."""
    deferred = functools.partial(sl.optim.AdamW, updates="deferred")
    for kind in (deferred, torch.optim.AdamW):
        parallel = DistributedDataParallel(model_of(0, sparse_grad=False))
        optimizer = kind(parallel.parameters(), torch.tensor(0.01))
        with Join([parallel]):
            for _ in range(2 + RANK):
                optimizer.zero_grad()
                parallel(batch(0, RANK)).sum().backward()
                optimizer.step()
            tables = [*optimizer.param_groups, *optimizer.state.values()]
            before = [(t, key, t[key]) for t in tables for key in t if torch.is_tensor(t[key])]
        assert all(table[key] is tensor for table, key, tensor in before)
        assert {int(state["step"]) for state in optimizer.state.values()} == {3}
        train(parallel, optimizer, [RANK])
        assert_replicas_equal(parallel)


def a_schedule_that_join_cannot_send_raises():
    def epoch(parallel, optimizer, after_step):
        for _ in range(2 + 2 * RANK):
            parallel(batch(0, RANK)).sum().backward()
            optimizer.step()
            after_step()

    def counted_by_hand(parallel, optimizer):
        rates = (0.1 / step for step in range(1, 99))
        for _ in range(2):
            with Join([parallel]):
                epoch(parallel, optimizer, lambda: optimizer.param_groups[0].update(lr=next(rates)))

    def epochs_in_one_join(parallel, optimizer):
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        with Join([parallel]):
            for _ in range(2):
                epoch(parallel, optimizer, lambda: None)
                scheduler.step()

    def two_optimizers(parallel, optimizer):
        other = sl.optim.AdamW(parallel.parameters())
        with Join([parallel]):
            epoch(parallel, optimizer, other.step)

    for loop, message in [
        (counted_by_hand, "different options"),
        (epochs_in_one_join, "different options"),
        (two_optimizers, "several of AdamW"),
    ]:
        parallel = DistributedDataParallel(model_of(0))
        with pytest.raises(RuntimeError, match=message):
            loop(parallel, sl.optim.AdamW(parallel.parameters()))


run(globals())
