"""updates="deferred" gives the dense run, whoever reads the weight and whenever."""

import contextlib
import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_equal, batch_of, densified
from torch import nn
from torch.nn.utils import prune
from twins import Twins, behind, random_gradient, raw, row_sparse

import sparse_linear as sl
from sparse_linear._core.slots import memory_of, slot_of

pytestmark = pytest.mark.usefixtures("defer_small_weights")

DEFERRED = [
    ("SGD", {"lr": 0.05, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.05, "momentum": 0.95, "nesterov": True, "weight_decay": 0.01}),
    ("Adam", {"lr": 0.01}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.1, "maximize": True}),
    ("AdamW", {"lr": 0.01, "betas": (0.9, 0.95)}),
    ("AdamW", {"lr": 0.01, "betas": (0.99, 0.9), "eps": 1e-5}),
    ("AdamW", {"lr": 0.01, "betas": (0.0, 0.99)}),
]


def long_run(name, options, schedule, device, dtype, steps=1000):
    """Each row has a gap and a first step of its own, and each column a scale."""
    gaps = torch.tensor([1, 2, 3, 7, 20, 60, 170, 400, 900]).repeat_interleave(7)
    firsts = torch.tensor([0, 1, 3, 9, 30, 99, 300]).repeat(9)
    scales = 10.0 ** torch.arange(-9, 0.5, 0.5)
    twins = Twins(name, (len(gaps), len(scales)), device, dtype, "deferred", **options)
    schedulers = [schedule(optimizer, steps) for optimizer in (twins.ours, twins.theirs)]
    travelled, fresh_starts = torch.zeros_like(twins.oracle), 0
    for step in range(steps):
        columns = ((step >= firsts) & ((step - firsts) % gaps == 0)).nonzero()[:, 0]
        rows = (torch.randn(len(columns), len(scales)) * scales).to(twins.weight)
        before = twins.oracle.detach().clone()
        twins.step(row_sparse(columns, rows, len(gaps)))
        travelled += (twins.oracle.detach() - before).abs()
        assert twins.pending > 0
        fresh_starts += twins.pending == 1
        for scheduler in schedulers:
            scheduler.step()
    twins.ours.flush()
    error = (twins.weight.detach().cpu() - twins.oracle.detach()).abs()
    rounding = steps * torch.finfo(dtype).eps * (twins.oracle.detach().abs() + travelled)
    assert (error <= 1e-3 * travelled + rounding).all()
    return fresh_starts


def constant(optimizer, steps):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)


def one_cycle(optimizer, steps):
    cycles = optimizer.defaults.get("momentum") != 0
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, steps + 1, cycle_momentum=cycles)


def jumps(optimizer, steps):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: [0, 1e-4, 1][step // 37 % 3])


@pytest.mark.parametrize("schedule", [constant, one_cycle, jumps])
@pytest.mark.parametrize(("name", "options"), DEFERRED, ids=str)
@pytest.mark.slow
def test_a_thousand_steps_stay_within_the_bar(name, options, schedule):
    long_run(name, options, schedule, "cpu", torch.float64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("name", "options"), [DEFERRED[i] for i in (0, 2, 4)], ids=str)
def test_every_back_end(kernel_device, name, options, dtype):
    long_run(name, options, one_cycle, kernel_device, dtype, steps=120)


def test_full_passes_are_rare_and_the_history_is_bounded():
    assert 2 <= long_run("AdamW", {}, constant, "cpu", torch.float64, steps=2300) <= 6


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_forward_sees_current_rows_and_leaves_the_rest(device, grad_enabled):
    twins = behind(device)
    x = batch_of([9, 4], 23, columns=torch.randint(10, (13,))).to(device)
    rest, version = raw(twins.weight)[10:], twins.weight._version
    x.values.requires_grad_()
    with torch.set_grad_enabled(grad_enabled):
        for _ in range(2):
            out = twins.layer(x)
            torch.testing.assert_close(
                out.cpu(), (densified(x) @ twins.oracle).float(), atol=1e-4, rtol=0
            )
    assert_equal(raw(twins.weight)[10:], rest)
    assert twins.weight._version == version
    if grad_enabled:
        (got,) = torch.autograd.grad(out.sum(), x.values)
        torch.testing.assert_close(
            got.cpu(), twins.oracle.sum(1)[x.indices.cpu()].float(), atol=1e-4, rtol=0
        )
    twins.train(2).ours.flush()
    twins.assert_same()


def test_concurrent_forwards_apply_drift_once():
    torch.set_num_threads(2)
    twins = behind(shape=(3000, 16))
    batches = [batch_of([5000] * 4, 3000) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(twins.layer, batches))
    twins.ours.flush()
    twins.assert_same()
    for x, out in zip(batches, outs, strict=True):
        assert_equal(out, twins.layer(x))


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_threads_share_out_repeated_rows(threads):
    outs = []
    for count in (1, threads):
        torch.manual_seed(0)
        torch.set_num_threads(count)
        twins = behind(shape=(9000, 3))
        outs += [twins.layer(batch_of([20_000] * 3, 9000)), raw(twins.weight)]
    torch.testing.assert_close(outs[:2], outs[2:], rtol=0, atol=0)


EYE = sl.as_batch(torch.eye(23))
READERS = {
    "flush": lambda t: t.ours.flush() or t.weight,
    "flush of another optimizer": lambda t: sl.optim.SGD([t.weight]).flush() or t.weight,
    "model state": lambda t: nn.Sequential(t.layer).state_dict()["0.weight"],
    "optimizer state": lambda t: t.ours.state_dict() and t.weight,
    "eval": lambda t: nn.Sequential(t.layer).eval()[0].weight,
    "pickle": lambda t: pickle.loads(pickle.dumps(t.layer)).weight,
    "deepcopy": lambda t: copy.deepcopy(t.layer).weight,
    "copy of the optimizer": lambda t: copy.deepcopy(t.ours).param_groups[0]["params"][0],
    "to": lambda t: t.layer.to(torch.float64).weight,
    "to_linear": lambda t: t.layer.to_linear().weight.T,
    "dense input": lambda t: t.layer(torch.eye(23)),
    "detached": lambda t: sl.addmm(None, EYE, t.weight.detach()),
    "transposed": lambda t: sl.addmm(None, sl.as_batch(torch.eye(5)), t.weight.T).T,
    "vmap": lambda t: torch.func.vmap(lambda v: t.layer(EYE.with_values(v)))(torch.ones(1, 23))[0],
}


@pytest.mark.parametrize("reader", READERS)
def test_readers_see_every_row_up_to_date(reader):
    twins = behind()
    twins.assert_same(READERS[reader](twins))


def test_a_write_a_read_and_a_kept_state_dict_on_each_back_end(device):
    twins = behind(device)
    for weight in (twins.weight, twins.oracle):
        weight.data.clamp_(-0.1, 0.1)
    kept = twins.train(2).layer.state_dict()
    assert twins.train(3).pending == 3
    twins.assert_same(kept["weight"])
    assert twins.train(2).pending == 2
    twins.assert_same()


def test_loaded_weights_do_not_inherit_drift():
    twins = behind()
    twins.layer.load_state_dict({"weight": torch.ones(23, 5)})
    assert_equal(twins.layer(EYE), torch.ones(23, 5))
    twins.oracle.data.fill_(1)
    twins.train(2).ours.flush()
    twins.assert_same()


def test_loading_optimizer_state_keeps_pending_drift():
    twins = behind()
    twins.ours.load_state_dict(copy.deepcopy(twins.theirs.state_dict()))
    twins.train(2).ours.flush()
    twins.assert_same()


def test_drift_outlives_the_optimizer_and_the_parameter():
    twins = behind()
    del twins.ours
    gc.collect()
    twins.assert_same(twins.layer(EYE))
    twins = behind()
    kept = twins.layer.state_dict()
    assert twins.train(3).pending == 3
    del twins.ours, twins.layer, twins.weight
    gc.collect()
    twins.assert_same(kept["weight"])


def test_a_dropped_model_frees_its_memory_without_the_collector():
    twins = behind()
    memory = [weakref.ref(t) for t in (twins.weight, memory_of(twins.weight))]
    del twins.ours, twins.layer, twins.weight
    assert [reference() for reference in memory] == [None, None]


def test_a_weight_pruned_later():
    twins = behind()
    prune.identity(twins.layer, "weight")
    twins.train(2).assert_same(twins.layer(EYE))


def test_the_values_gradient_catches_up_by_itself():
    twins = behind()
    parts = (EYE.offsets, EYE.indices, torch.ones(23, 5), twins.weight, 1.0)
    with torch.no_grad():
        got = torch.ops.sparse_linear.values_gradient.default(*parts)
    assert twins.pending == 4
    torch.testing.assert_close(got, twins.oracle.sum(1).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "second",
    [
        lambda p: sl.optim.SGD(p, 0.1, 0.9, updates="deferred"),
        lambda p: torch.optim.SGD(p, 0.1, 0.9),
    ],
)
def test_two_optimizers_in_turns(second):
    twins = behind()
    pairs = [
        (twins.ours, twins.theirs),
        (second([twins.weight]), torch.optim.SGD([twins.oracle], 0.1, 0.9)),
    ]
    for turn in (1, 0, 1, 0):
        twins.ours, twins.theirs = pairs[turn]
        twins.train(2)
    twins.assert_same(twins.layer.state_dict()["weight"])


def test_a_dense_gradient_or_another_mode_in_between():
    twins = behind()
    twins.step(torch.randn(23, 5))
    twins.assert_same()
    twins.train(2).ours.param_groups[0]["updates"] = "dense"
    twins.train(1).assert_same()


def test_resuming_gives_the_uninterrupted_run():
    twins = behind()
    layer = sl.SparseLinear(23, 5, bias=False)
    optimizer = sl.optim.AdamW(layer.parameters())
    layer.load_state_dict(twins.layer.state_dict())
    optimizer.load_state_dict(copy.deepcopy(twins.ours.state_dict()))
    for _ in range(4):
        layer.weight.grad = random_gradient(layer.weight)
        optimizer.step()
        twins.step(layer.weight.grad)
    assert optimizer.pending_steps(layer.weight) == 4
    assert_equal(layer.state_dict()["weight"], twins.layer.state_dict()["weight"])


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("SGD", {}, None),
        ("Adagrad", {}, None),
        ("Adagrad", {"weight_decay": 0.1}, "weight decay is coupled"),
        ("Adam", {"weight_decay": 0.1}, "weight decay is coupled.* AdamW"),
        ("AdamW", {"amsgrad": True}, "amsgrad"),
        ("AdamW", {"betas": (0.9, 0.0), "eps": 0.1}, "beta2"),
    ],
    ids=str,
)
def test_other_options_leave_nothing_pending_and_say_so_once(name, options, cause):
    twins = Twins(name, updates="deferred", lr=0.05, **options)
    with pytest.warns(UserWarning, match=cause) if cause else contextlib.nullcontext():
        twins.train(1)
    assert twins.train(3).pending == 0
    twins.assert_same()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(23, 5, dtype=torch.bfloat16),
        lambda: torch.ones(23, 5).share_memory_(),
        lambda: torch.ones(24, 5)[1:],
        lambda: torch.ones(5, 23).T,
        lambda: torch.ones(23, 5, 2),
    ],
)
def test_other_weights_leave_nothing_pending(make):
    weight = nn.Parameter(make())
    weight.grad = random_gradient(weight)
    optimizer = sl.optim.AdamW([weight], updates="deferred")
    with pytest.warns(UserWarning, match="deferral is off .* while it is"):
        optimizer.step()
    assert (optimizer.pending_steps(weight), type(weight)) == (0, nn.Parameter)


@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_bare_parameter_defers(kind):
    weight = kind(torch.randn(23, 5))
    oracle, made_as = weight.detach().clone().requires_grad_(), type(weight)
    ours, theirs = (
        sl.optim.AdamW([weight], 0.05, updates="deferred"),
        torch.optim.AdamW([oracle], 0.05),
    )
    for x in [batch_of([2, 1], 23) for _ in range(5)]:
        ours.zero_grad(), theirs.zero_grad()
        sl.addmm(None, x, weight, sparse_grad=True).sin().sum().backward()
        (x.to_dense() @ oracle).sin().sum().backward()
        ours.step(), theirs.step()
    assert ours.pending_steps(weight) == 5
    torch.testing.assert_close(weight, oracle, atol=1e-4, rtol=0)
    assert type(weight) is made_as


def test_pending_steps_takes_only_the_optimizers_parameters():
    twins = behind()
    with pytest.raises(ValueError, match="not one of the optimizer's parameters"):
        twins.ours.pending_steps(twins.oracle)
    with pytest.raises(TypeError, match="expected a parameter, but got SparseLinear"):
        twins.ours.pending_steps(twins.layer)
    assert twins.pending == 4
    assert Twins("AdamW").train(2).pending == 0


def test_the_full_pass_is_taken_when_most_rows_are_touched(monkeypatch):
    monkeypatch.undo()
    twins = Twins("AdamW", (20_000, 64), updates="deferred")
    assert twins.train(2, fraction=0.05).pending == 2
    assert twins.train(1, fraction=0.9).pending == 0
    twins.assert_same()


@pytest.mark.parametrize(
    ("crowded_steps", "is_replicated", "full_passes_after"),
    [(7, False, 0), (9, False, 7), (16, False, 0), (9, True, 0)],
)
def test_deferring_resumes_when_long_batches_touch_few_rows(
    monkeypatch, crowded_steps, is_replicated, full_passes_after
):
    monkeypatch.undo()
    layer = sl.SparseLinear(20_000, 16)
    optimizer = sl.optim.AdamW(layer.parameters(), updates="deferred")
    slot_of(layer.weight).is_replicated = is_replicated
    pending = []
    for distinct in [20_000] * crowded_steps + [100] * 8:
        optimizer.zero_grad()
        layer(batch_of([9000], 20_000, columns=torch.arange(9000) % distinct)).sum().backward()
        optimizer.step()
        pending.append(optimizer.pending_steps(layer.weight))
    assert pending.index(1) == crowded_steps + full_passes_after
    assert pending[-1] == 8 - full_passes_after
