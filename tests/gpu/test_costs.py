"""What a step asks of the host and the device: waits, launches and allocations."""

import pytest
import torch
from support import assert_equal, batch_of
from trainer import Trainer
from twins import Twins, row_sparse

import sparse_linear as sl
from sparse_linear._deferred.costs import most_touched_rows

MODES = ["dense", "lazy", "deferred"]
CLIPS = [None, sl.optim.clip_grad_norm_, sl.optim.clip_grad_value_]
OPTIMIZERS = {"AdamW": {}, "SGD": {"momentum": 0.9}, "Adagrad": {"rowwise": True}}

pytestmark = pytest.mark.usefixtures("defer_small_weights")


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("updates", MODES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_never_waits(gpu, name, updates, clip):
    trainer = Trainer(gpu, name, updates=updates, clip=clip, **OPTIMIZERS[name])
    for _ in range(3):  # the first makes the state
        with gpu.counting() as counts:
            trainer.step()
        assert counts.waits == 0
    is_deferred = updates == "deferred" and name != "Adagrad"
    assert trainer.optimizer.pending_steps(trainer.layer.weight) == 3 * is_deferred


@pytest.mark.parametrize("set_to_none", [False, True])
def test_accumulating_and_pytorchs_clipping_do_not_wait(gpu, set_to_none):
    trainer = Trainer(gpu, uses=2, clip=torch.nn.utils.clip_grad_norm_)
    trainer.step()
    with gpu.counting() as counts:
        trainer.optimizer.zero_grad(set_to_none)
        trainer.backward(), trainer.backward()
        trainer.finish()
    assert counts.waits == 0


def test_a_coo_gradient_waits_for_its_size_and_for_its_check(gpu):
    trainer = Trainer(gpu, sparse_grad=True)
    trainer.step()
    with gpu.counting() as counts:
        trainer.step()
    assert counts.waits == 2


def test_a_learning_rate_on_the_device_is_not_waited_for(gpu):
    trainer = Trainer(gpu, capturable=True, lr=torch.tensor(0.1, device=gpu.device))
    trainer.step()
    with gpu.counting() as counts:
        trainer.step()
    assert counts.waits == 0


def test_starting_the_history_again_does_not_wait(gpu):
    trainer, pending = Trainer(gpu, updates="deferred", betas=(0.9, 0.6)), []
    with gpu.counting() as counts:
        for _ in range(30):
            trainer.step()
            pending.append(trainer.optimizer.pending_steps(trainer.layer.weight))
    assert pending.count(1) > 1
    assert counts.waits == 0


def test_copying_the_next_batch_need_not_wait(gpu):
    trainer, batch = Trainer(gpu), batch_of([2] * 6, 400).pin_memory()
    trainer.step()
    with gpu.counting() as counts:
        trainer.x.copy_(batch, non_blocking=True)
    assert counts.waits == 0


@pytest.mark.parametrize(
    ("options", "launches", "allocations"),
    [
        ({"updates": "dense"}, 7, 8),
        ({"updates": "lazy"}, 7, 8),
        ({"updates": "deferred"}, 9, 8),
        ({"updates": "lazy", "capturable": True}, 10, 11),
    ],
)
def test_launches_and_allocations(emulator, options, launches, allocations):
    trainer, upstream = Trainer(emulator, width=128, **options), torch.ones(6, 128)
    trainer.step()
    trainer.optimizer.zero_grad()
    with emulator.counting() as counts:
        trainer.layer(trainer.x).backward(upstream)
        trainer.optimizer.step()
    assert (counts.launches, counts.waits, counts.allocations) == (launches, 0, allocations)


@pytest.mark.parametrize("change", ["ids", "values", "rebuilt", "scaled"])
def test_a_gradient_of_ours_that_was_changed_is_checked_again(gpu, change):
    twins = Twins("Adagrad", (9, 2), gpu.device, lr=0.5)
    twins.layer(sl.one_hot(torch.tensor([1, 4, 7]), 9).to(gpu.device)).sum().backward()
    gradient = twins.weight.grad
    if change == "ids":
        gradient._indices().copy_(torch.tensor([[7, 2, 7]]))
    elif change == "values":
        gradient._values().mul_(3)
    elif change == "rebuilt":
        gradient = row_sparse(gradient._indices()[0, 1:], gradient._values()[1:], 9)
    else:
        gradient = gradient * 2 + gradient
    twins.step(gradient)
    twins.assert_same()


def test_a_bad_row_in_a_gradient_of_ours_is_refused(gpu):
    trainer = Trainer(gpu, sparse_grad=True)
    trainer.backward()
    before = trainer.layer.weight.detach().clone()
    trainer.layer.weight.grad._indices()[0, -1] = 400
    with pytest.raises(IndexError, match="gradient row 400"):
        trainer.optimizer.step()
    assert_equal(trainer.layer.weight, before)


@pytest.mark.parametrize("options", [{"updates": "deferred"}, {"capturable": True}])
def test_what_we_keep_is_recorded_on_each_stream_that_uses_it(emulator, options):
    trainer = Trainer(emulator, **options)
    for _ in range(3):
        with emulator.side_stream():
            trainer.x.copy_(batch_of([2] * 6, 400))
            trainer.step()
    users = {parameter.untyped_storage() for parameter in trainer.layer.parameters()}
    assert [storage.nbytes() for storage in set(emulator.unrecorded) - users] == []
    assert trainer.layer.bias.untyped_storage() in emulator.unrecorded  # so it can be noticed


def test_a_stream_waits_for_the_one_that_last_caught_rows_up(emulator):
    trainer = Trainer(emulator, updates="deferred")
    with emulator.side_stream() as first:
        trainer.step()
    trainer.layer(trainer.x)
    assert emulator.stream.waited_for == [first]


def test_a_read_that_brings_rows_up_to_date_waits_for_them(emulator):
    trainer = Trainer(emulator, updates="deferred").warm_up()
    with emulator.counting() as counts:
        trainer.layer.weight.sum()
    assert counts.waits == 1


def test_a_gpu_defers_only_larger_weights(gpu):
    small, large = (torch.empty(rows, 256, device=gpu.device) for rows in (4_000, 40_000))
    assert [most_touched_rows(weight, False) > 100 for weight in (small, large)] == [False, True]
    assert most_touched_rows(small.to("meta"), False) > 100
