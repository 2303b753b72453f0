"""A replayed step is the eager one, and a step that could not be is refused."""

import copy
import pickle

import pytest
import torch
from support import assert_equal, batch_of, densified
from trainer import Trainer, batches
from twins import raw

import sparse_linear as sl
from sparse_linear._batch import masks
from sparse_linear._core import kernels
from sparse_linear._gpu.kernels import GpuReference

OPTIMIZERS = [
    ("AdamW", {"weight_decay": 0.3}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True, "maximize": True, "eps": 0.01}),
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.2, "initial_accumulator_value": 0.1}),
    ("Adagrad", {"rowwise": True, "weight_decay": 0.1}),
]


def train(trainer, step, data):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.7)
    trainer.optimizer._opt_called = True  # as a replay cannot tell the scheduler
    for batch in data:
        trainer.x.copy_(batch)
        step()
        scheduler.step()
    return trainer.tensors()


def replayed_and_eager(gpu, name="AdamW", **options):
    torch.manual_seed(0)
    data = batches(options.get("features", 400))
    replayed, eager = (Trainer(gpu, name, capturable=True, **options).warm_up() for _ in range(2))
    return train(replayed, replayed.captured().replay, data), train(eager, eager.step, data)


def assert_same_bits(got, want):
    for mine, theirs in zip(got, want, strict=True):
        assert_equal(mine, theirs)


@pytest.mark.parametrize("updates", ["dense", "lazy"])
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_replays_are_the_eager_steps(gpu, name, options, updates):
    got, want = replayed_and_eager(gpu, name, updates=updates, **options)
    assert_same_bits(got, want)
    on_the_host = Trainer(gpu, name, updates=updates, **options).warm_up()
    torch.manual_seed(0)
    torch.testing.assert_close(got, train(on_the_host, on_the_host.step, batches()))


@pytest.mark.parametrize("updates", ["dense", "lazy"])
@pytest.mark.parametrize(
    "options",
    [
        {"features": 5},  # as many padded rows as the weight has
        {"width": 1},
        {"width": 131},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
        {"dtype": torch.float64},
        {"sparse_grad": True},
        {"width": 1, "uses": 2},
        {"uses": 2},
        {"clip": sl.optim.clip_grad_value_},
        {"clip": sl.optim.clip_grad_value_, "uses": 2},
    ],
    ids=lambda options: "-".join(f"{k}={getattr(v, '__name__', v)}" for k, v in options.items()),
)
def test_other_layers_and_losses(gpu, options, updates):
    assert_same_bits(*replayed_and_eager(gpu, updates=updates, **options))


@pytest.mark.parametrize("uses", [1, 2])
def test_clipping_by_norm(gpu, uses):
    """The padding changes the order of the norm's sum."""
    options = {"clip": sl.optim.clip_grad_norm_, "uses": uses, "momentum": 0.9, "updates": "lazy"}
    torch.testing.assert_close(*replayed_and_eager(gpu, "SGD", **options))


def test_replays_are_torchs_dense_adamw(gpu):
    trainer = Trainer(gpu, capturable=True, dtype=torch.float64)
    linear = trainer.layer.to_linear().cpu()
    optimizer = torch.optim.AdamW(linear.parameters(), lr=0.05)
    data = [trainer.x.to_dense().cpu(), *map(densified, sparse := batches())]
    graph = trainer.warm_up().captured()
    for batch in sparse:
        trainer.x.copy_(batch)
        graph.replay()
    for dense in data:
        optimizer.zero_grad()
        linear(dense).sin().sum().backward()
        optimizer.step()
    torch.testing.assert_close(trainer.layer.weight.cpu(), linear.weight.T)
    torch.testing.assert_close(trainer.layer.bias.cpu(), linear.bias)


def test_a_replayed_gradient_can_be_read_and_viewed_between_replays(gpu):
    trainer = Trainer(gpu)
    with gpu.capture() as graph:
        trainer.layer(trainer.x).sum().backward()
    for batch in batches():
        trainer.x.copy_(batch)
        graph.replay()
        gradient = trainer.layer.weight.grad
        assert_equal(gradient, densified(batch).sum(0)[:, None].expand(-1, 4))
        assert_equal(gradient[:, 0], densified(batch).sum(0))


def test_the_operations_on_a_batch_that_can_be_captured(gpu, monkeypatch):
    monkeypatch.setattr(masks, "_takes_one_cpu_mask", lambda _: False)  # as on a GPU
    trainer, identity = Trainer(gpu), torch.eye(400, dtype=torch.float64, device=gpu.device)
    with gpu.capture() as graph:
        ones = trainer.x.with_values(torch.ones_like(trainer.x.values)).to(torch.float64)
        counts, kept = (sl.addmm(None, x, identity) for x in (ones, sl.dropout(ones)))
    trainer.x.copy_(batch := batch_of([40] * 6, 400))
    graph.replay()
    assert_equal(counts, densified(batch.with_values(torch.ones(240))))
    assert (kept <= 2 * counts).all()
    assert 80 < kept.sum() / 2 < 160


@pytest.mark.parametrize("uses", [1, 2])
@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("name", ["Adam", "FTRL"])
def test_a_replayed_backward_with_the_rest_left_eager(gpu, name, is_scaled, uses):
    options = {"updates": "lazy"} if name == "Adam" else {}
    replayed, eager = (
        Trainer(gpu, name, clip=sl.optim.clip_grad_value_, uses=uses, **options) for _ in range(2)
    )
    with gpu.capture() as graph:
        replayed.backward()
    for batch in batches():
        eager.optimizer.zero_grad()
        for trainer, backward in ((replayed, graph.replay), (eager, eager.backward)):
            trainer.x.copy_(batch)
            backward()
            if is_scaled:  # as GradScaler does
                trainer.layer.weight.grad.mul_(0.25)
            trainer.finish()
        assert_equal(replayed.layer.weight, eager.layer.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_learning_rate_in_a_tensor(gpu, dtype):
    data, lr = batches(), torch.tensor(0.05, dtype=dtype, device=gpu.device)
    replayed, eager = Trainer(gpu, capturable=True, lr=lr).warm_up(), Trainer(gpu).warm_up()
    got = train(replayed, replayed.captured().replay, data)
    torch.testing.assert_close(got, train(eager, eager.step, data))


@pytest.mark.parametrize(
    "assign",
    [
        lambda group: group.__setitem__("lr", 0.0),
        lambda group: group.update(lr=0),
        lambda group: group.__ior__({"lr": 0.0}),
    ],
)
def test_a_learning_rate_set_by_hand(gpu, assign):
    trainer = Trainer(gpu, capturable=True).warm_up()
    graph, before = trainer.captured(), raw(trainer.layer.weight)
    assign(trainer.optimizer.param_groups[0])
    graph.replay()
    assert_equal(trainer.layer.weight, before)
    with pytest.raises(ValueError, match="lr must be finite"):
        trainer.optimizer.param_groups[0]["lr"] = -1.0


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adagrad"])
def test_a_checkpoint_after_replays_resumes(gpu, name):
    first, second = (Trainer(gpu, name, capturable=True).warm_up() for _ in range(2))
    graph = first.captured()
    graph.replay()
    second.layer.load_state_dict(first.layer.state_dict())
    second.optimizer.load_state_dict(pickle.loads(pickle.dumps(first.optimizer.state_dict())))
    graph.replay()
    second.warm_up()
    graph.replay()
    second.captured().replay()
    assert_same_bits(second.tensors(), first.tensors())
    copied = copy.deepcopy(first.optimizer)
    copied.param_groups[0]["lr"] = 9.0
    graph.replay()
    second.step()
    assert_same_bits(second.tensors(), first.tensors())


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("change of betas", lambda ours: ours.param_groups[0].update(betas=(0.5, 0.9))),
        ("change of weight_decay", lambda ours: ours.param_groups[0].update(weight_decay=0.5)),
        ("change of lr", lambda ours: ours.param_groups[0].update(lr=torch.tensor(0.5))),
        ("load_state_dict", lambda ours: ours.load_state_dict(ours.state_dict())),
        ("add_param_group", lambda ours: ours.add_param_group({"params": [torch.ones(2)]})),
    ],
)
def test_a_change_that_replays_cannot_follow_warns(gpu, cause, change):
    trainer = Trainer(gpu, capturable=True).warm_up()
    trainer.captured()
    trainer.optimizer.param_groups[0].update(eps=1e-8, name="no step reads this")
    with pytest.warns(UserWarning, match=f"captured before .*{cause}"):
        change(trainer.optimizer)


def assert_refused(trainer, work, match):
    before = raw(trainer.layer.weight)
    with pytest.raises(RuntimeError, match=match), trainer.gpu.capture():
        work()
    assert_equal(raw(trainer.layer.weight), before)


@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD", "Adagrad", "FTRL"])
def test_a_step_that_is_not_capturable_is_refused(gpu, name, sparse_grad):
    trainer = Trainer(gpu, name, sparse_grad=sparse_grad).warm_up()
    assert_refused(trainer, trainer.step, "cannot be captured.*capturable=True")


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_first_step_is_refused(gpu, name):
    trainer = Trainer(gpu, name, capturable=True)
    assert_refused(trainer, trainer.step, "at least one step")
    trainer.warm_up().captured().replay()


@pytest.mark.parametrize("uses", [1, 2])
def test_a_gradient_from_before_the_capture_is_refused(gpu, uses):
    trainer = Trainer(gpu, capturable=True, uses=uses).warm_up()
    assert_refused(trainer, trainer.optimizer.step, "computed before the capture")
    assert_refused(trainer, trainer.backward, "computed before the capture")


def test_a_coo_gradient_for_another_optimizer_is_refused(gpu):
    trainer = Trainer(gpu, sparse_grad=True)
    del trainer.optimizer
    assert_refused(trainer, trainer.backward, r"only for an optimizer of sl\.optim")


def test_a_replayed_gradient_may_be_zeroed(gpu):
    replayed, eager = (Trainer(gpu, capturable=True).warm_up() for _ in range(2))
    replayed.optimizer.zero_grad()
    with gpu.capture() as graph:
        replayed.backward()
    for _ in range(2):
        replayed.optimizer.zero_grad(set_to_none=False)
        graph.replay()
        replayed.finish(), eager.step()
    assert_same_bits(replayed.tensors(), eager.tensors())


def test_a_scheduler_or_a_copy_within_the_capture_is_refused(gpu):
    trainer = Trainer(gpu, capturable=True).warm_up()
    group, batch = trainer.optimizer.param_groups[0], batch_of([1] * 6, 400).to(gpu.device)
    assert_refused(trainer, lambda: group.update(lr=0.1), "between replays")
    assert_refused(trainer, lambda: trainer.x.copy_(batch), "between replays")


def test_the_fallback_is_refused(gpu, monkeypatch):
    trainer = Trainer(gpu, capturable=True).warm_up()
    monkeypatch.setitem(kernels.by_device, gpu.device, GpuReference())
    assert_refused(trainer, trainer.step, "where the CUDA kernels are in use")
    trainer.layer.sparse_grad = True
    assert_refused(trainer, trainer.step, "where the CUDA kernels are in use")


def test_a_capturable_optimizer_steps_eagerly_on_the_fallback(gpu, monkeypatch):
    monkeypatch.setitem(kernels.by_device, gpu.device, GpuReference())
    data, trainers = batches(), [Trainer(gpu, capturable=flag).warm_up() for flag in (True, False)]
    torch.testing.assert_close(*(train(trainer, trainer.step, data) for trainer in trainers))


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"updates": "deferred"}, "not supported with updates='deferred'"),
        ({"betas": (torch.tensor(0.9), torch.tensor(0.99))}, "only lr can be a tensor"),
        ({"lr": torch.tensor(0.1).half()}, "float32 or float64 tensor"),
    ],
)
def test_options_that_cannot_be_captured(gpu, options, match):
    with pytest.raises(ValueError, match=match):
        Trainer(gpu, capturable=True, **options).step()


@pytest.mark.usefixtures("defer_small_weights")
class TestDeferred:
    def test_rows_that_are_behind_are_refused(self, gpu):
        trainer = Trainer(gpu, updates="deferred").warm_up()
        assert_refused(trainer, lambda: trainer.layer(trainer.x), "rows are behind")
        assert_refused(trainer, lambda: trainer.layer.weight.sum(), "rows are behind")
        assert trainer.optimizer.pending_steps(trainer.layer.weight) == 1

    @pytest.mark.parametrize("is_dense", [False, True])
    @pytest.mark.parametrize("moment", ["before a step", "after a flush", "before the optimizer"])
    def test_a_captured_forward_reads_current_rows(self, gpu, moment, is_dense):
        trainer, twin = Trainer(gpu, updates="deferred"), Trainer(gpu)
        if moment == "after a flush":
            twin.warm_up(), trainer.warm_up().optimizer.flush()
        every_row = sl.one_hot(torch.arange(400), 400).to(gpu.device)
        every_row = every_row.to_dense().float() if is_dense else every_row
        with torch.no_grad():
            twin.layer(every_row)  # cuBLAS cannot start within a capture
            with gpu.capture() as graph:
                out = trainer.layer(every_row)
        if moment == "before the optimizer":
            trainer.optimizer = sl.optim.AdamW(trainer.layer.parameters(), 0.05, updates="deferred")

        with pytest.warns(UserWarning, match="deferral is off .* captured CUDA graph"):
            trainer.step()
        twin.step()
        for batch in batches():
            for each in (trainer, twin):
                each.x.copy_(batch)
                each.step()
            graph.replay()
            torch.testing.assert_close(out, twin.layer(every_row))

    def test_a_step_is_refused(self, gpu):
        trainer = Trainer(gpu, updates="deferred").warm_up()
        trainer.optimizer.flush()
        assert_refused(trainer, trainer.step, "cannot be captured")


class TestTheEmulatedGraph:
    """It must fail where a real one would."""

    def test_nothing_runs_until_a_replay_and_numbers_are_frozen(self, emulator):
        total, number = torch.zeros(2), [1.0]
        with emulator.capture() as graph:
            total += number[0]
        number[0] = 5.0
        assert_equal(total, [0, 0])
        graph.replay(), graph.replay()
        assert_equal(total, [2, 2])

    @pytest.mark.parametrize("wait", [float, lambda t: t.tolist(), torch.nonzero, torch.unique])
    def test_a_wait_is_refused(self, emulator, wait):
        trainer = Trainer(emulator)
        with torch.no_grad():
            assert_refused(trainer, lambda: wait(trainer.layer(trainer.x).sum()), "not permitted")

    def test_freed_memory_is_noticed(self, emulator):
        trainer = Trainer(emulator)
        with torch.no_grad(), emulator.capture() as graph:
            trainer.layer(trainer.x)
        del trainer.x
        with pytest.raises(AssertionError, match="freed"):
            graph.replay()


def captured_backward(gpu, trainer, set_to_none=True):
    with gpu.capture() as graph:
        trainer.optimizer.zero_grad(set_to_none)
        trainer.layer(trainer.x).sum().backward()
    return graph


def test_a_copy_of_a_replayed_gradient_outlasts_the_next_replay(gpu):
    graph, copies = captured_backward(gpu, trainer := Trainer(gpu)), []
    for batch in (data := batches()):
        trainer.x.copy_(batch)
        graph.replay()
        copies.append(trainer.layer.weight.grad.clone())
    assert_equal(sum(copies)[:, 0], sum(densified(batch).sum(0) for batch in data))


def test_two_graphs_take_turns_with_one_gradient(gpu):
    trainer, graphs = Trainer(gpu).warm_up(), []
    for batch in (data := batches()[:2]):
        trainer.x = batch.to(gpu.device).with_capacity(300)
        graphs.append((trainer.x, captured_backward(gpu, trainer, set_to_none=False)))
    for turn in (0, 1, 1, 0):
        graphs[turn][1].replay()
        assert_equal(trainer.layer.weight.grad[:, 0], densified(data[turn]).sum(0))


def test_a_step_on_another_graph_s_gradient_is_refused(gpu):
    trainer = Trainer(gpu, capturable=True).warm_up()
    (graph := captured_backward(gpu, trainer)).replay()
    assert_refused(trainer, trainer.finish, "computed before the capture")
    graph.replay()


def test_tables_are_replayed_and_resizing_then_warns(gpu):
    results, data = [], torch.randint(40, (3, 1100, 2)).to(gpu.device)
    for is_replayed in (True, False):
        torch.manual_seed(0)
        table, bags = sl.Embedding(40, 4, 0).to(gpu.device), sl.EmbeddingBag(40, 4).to(gpu.device)
        optimizer, ids = (
            sl.optim.Adam([table.weight, bags.weight], capturable=True),
            data[0].clone(),
        )

        def step(table=table, bags=bags, optimizer=optimizer, ids=ids):
            optimizer.zero_grad()
            (table(ids).sum(1) * bags(ids)).sum().backward()
            optimizer.step()

        with gpu.side_stream():
            step()
        if is_replayed:
            with gpu.capture() as graph:
                step()
        for batch in data:
            ids.copy_(batch)
            graph.replay() if is_replayed else step()
        results.append([table.weight.detach().cpu().clone(), bags.weight.detach().cpu().clone()])
        if is_replayed:
            with pytest.warns(UserWarning, match="before resize"):
                sl.resize(table, 50)
    assert_same_bits(*results)


def test_a_lazy_step_on_a_written_out_gradient_is_refused(gpu):
    trainer = Trainer(gpu, capturable=True, updates="lazy").warm_up()
    trainer.clip = lambda *_: trainer.layer.weight.grad.add_(1)
    assert_refused(trainer, trainer.step, "after a view of its gradient")
