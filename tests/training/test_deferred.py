"""updates="deferred" gives the dense run, whoever reads the weight and whenever."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_equal, batch_of, densified
from torch import nn
from torch.nn.utils import prune
from twins import Twins, random_gradient, row_sparse

import sparse_linear as sl
from sparse_linear._training import backlog as _deferred
from sparse_linear.optim import _deferral

PAYS = _deferral.pays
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


@pytest.fixture(autouse=True)
def _defer_even_small_weights(monkeypatch):
    monkeypatch.setattr(_deferral, "pays", lambda *_: True)


def is_behind(weight):
    return weight.data_ptr() in _deferred.backlogs


def behind(device="cpu", shape=(23, 5)):
    """Twins whose raw weights differ by the drift that is still to come."""
    twins = Twins("AdamW", shape, device, updates="deferred", lr=0.05, weight_decay=0.5).train(4)
    assert is_behind(twins.weight)
    assert (twins.weight.cpu() - twins.oracle).abs().max() > 0.01
    return twins


def long_run(name, options, schedule, device, dtype, steps=1000):
    """Each row has a gap and a first step of its own, and each column a scale."""
    gaps = torch.tensor([1, 2, 3, 7, 20, 60, 170, 400, 900]).repeat_interleave(7)
    firsts = torch.tensor([0, 1, 3, 9, 30, 99, 300]).repeat(9)
    scales = 10.0 ** torch.arange(-9, 0.5, 0.5)
    twins = Twins(name, (len(gaps), len(scales)), device, dtype, "deferred", **options)
    schedulers = [schedule(optimizer, steps) for optimizer in (twins.ours, twins.theirs)]
    travelled, backlogs = torch.zeros_like(twins.oracle), set()
    for step in range(steps):
        columns = ((step >= firsts) & ((step - firsts) % gaps == 0)).nonzero()[:, 0]
        rows = (torch.randn(len(columns), len(scales)) * scales).to(twins.weight)
        before = twins.oracle.detach().clone()
        twins.step(row_sparse(columns, rows, len(gaps)))
        travelled += (twins.oracle.detach() - before).abs()
        backlogs.add(_deferred.backlogs[twins.weight.data_ptr()])
        for scheduler in schedulers:
            scheduler.step()
    twins.ours.flush()
    error = (twins.weight.detach().cpu() - twins.oracle.detach()).abs()
    rounding = steps * torch.finfo(dtype).eps * (twins.oracle.detach().abs() + travelled)
    assert (error <= 1e-3 * travelled + rounding).all()
    return len(backlogs)


def constant(optimizer, steps):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)


def one_cycle(optimizer, steps):
    cycles = optimizer.defaults.get("momentum") != 0
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, steps + 1, cycle_momentum=cycles)


def jumps(optimizer, steps):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: [0, 1e-4, 1][step // 37 % 3])


@pytest.mark.parametrize("schedule", [constant, one_cycle, jumps])
@pytest.mark.parametrize(("name", "options"), DEFERRED, ids=str)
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
    rest, version = twins.weight[10:].detach().clone(), twins.weight._version
    x.values.requires_grad_()
    with torch.set_grad_enabled(grad_enabled):
        for _ in range(2):
            out = twins.layer(x)
            torch.testing.assert_close(
                out.cpu(), (densified(x) @ twins.oracle).float(), atol=1e-4, rtol=0
            )
    assert_equal(twins.weight[10:], rest)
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
    view = twins.weight.detach()
    del twins.ours, twins.layer, twins.weight
    gc.collect()
    assert not is_behind(view)
    twins.assert_same(view)


def test_a_weight_pruned_later_is_no_longer_deferred():
    twins = behind()
    twins.ours.flush()
    prune.identity(twins.layer, "weight")
    twins.train(2).assert_same()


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
    assert is_behind(layer.weight)
    assert_equal(layer.state_dict()["weight"], twins.layer.state_dict()["weight"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("Adagrad", {}),
        ("Adagrad", {"weight_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1}),
        ("AdamW", {"amsgrad": True}),
        ("AdamW", {"betas": (0.9, 0.0), "eps": 0.1}),
    ],
    ids=str,
)
def test_other_options_leave_nothing_pending(name, options):
    Twins(name, updates="deferred", lr=0.05, **options).train(4).assert_same()


def tied_to_an_embedding():
    model = nn.ModuleList([sl.SparseLinear(23, 5), nn.Embedding(23, 5, sparse=True)])
    model[1].weight = model[0].weight
    return copy.deepcopy(model)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Embedding(23, 5, sparse=True),
        tied_to_an_embedding,
        lambda: nn.ParameterList([torch.ones(23, 5)]),
        lambda: sl.SparseLinear(23, 5, dtype=torch.bfloat16),
        lambda: sl.SparseLinear(23, 5).share_memory(),
    ],
)
def test_other_weights_leave_nothing_pending(make):
    model = make()
    weight = next(model.parameters())
    weight.grad = random_gradient(weight)
    sl.optim.AdamW(model.parameters(), updates="deferred").step()
    assert not is_behind(weight)


def test_the_full_pass_is_taken_when_most_rows_are_touched(monkeypatch):
    monkeypatch.setattr(_deferral, "pays", PAYS)
    twins = Twins("AdamW", (20_000, 64), updates="deferred")
    assert is_behind(twins.train(2, fraction=0.05).weight)
    assert not is_behind(twins.train(1, fraction=0.9).weight)
    twins.assert_same()
