"""The dense and lazy modes against torch.optim, and what every mode shares."""

import copy
import inspect
import io

import pytest
import torch
from support import DTYPES, assert_equal, batch_of, shifted
from torch import nn
from twins import Twins, random_gradient, row_sparse

import sparse_linear as sl

NAMES = ["SGD", "Adagrad", "Adam", "AdamW"]
CONFIGURATIONS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.3}),
    ("Adam", {"lr": torch.tensor(0.01), "eps": 1e-3}),
    ("Adam", {"lr": 0.01, "weight_decay": 0.1, "maximize": True}),
    ("Adam", {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {"lr": 0.01, "betas": (0.5, 0.6), "amsgrad": True}),
]


def mixed_model(dtype=None):
    torch.manual_seed(1)
    first = sl.SparseLinear(40, 6, dtype=dtype, sparse_grad=True)
    return nn.Sequential(first, nn.Tanh(), nn.Linear(6, 2, dtype=dtype))


def train(model, optimizer, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        optimizer.zero_grad()
        model(batch_of([2, 3], 40).to(model[0].weight.device)).square().sum().backward()
        optimizer.step()


@pytest.mark.parametrize("name", NAMES)
def test_arguments_are_those_of_torch(name):
    def defaults(kind):
        return [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]

    assert issubclass(getattr(sl.optim, name), torch.optim.Optimizer)
    ours = {"updates", "rowwise"} | ({"capturable"} if name in ("SGD", "Adagrad") else set())
    shared = [d for d in defaults(getattr(sl.optim, name)) if d[0] not in ours]
    assert shared == defaults(getattr(torch.optim, name))


@pytest.mark.parametrize("name", NAMES)
def test_capturable_changes_nothing_on_the_cpu(name):
    models = [mixed_model(), mixed_model()]
    for model, capturable in zip(models, (False, True), strict=True):
        train(model, getattr(sl.optim, name)(model.parameters(), capturable=capturable), range(3))
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(700, 1), (300, 5), (23, 16), (9, 1100)], ids=str)
@pytest.mark.parametrize(("name", "options"), CONFIGURATIONS, ids=str)
def test_dense_updates_are_those_of_torch(kernel_device, name, options, shape):
    twins = Twins(name, shape, kernel_device, torch.float64, **options).train(4).train(1, 0.0)
    torch.testing.assert_close(twins.weight.cpu(), twins.oracle, rtol=1e-7, atol=1e-8)
    for key, want in twins.theirs.state[twins.oracle].items():
        torch.testing.assert_close(twins.ours.state[twins.weight][key].cpu(), want)


@pytest.mark.parametrize("updates", ["dense", "lazy"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_tail_and_type(kernel_device, dtype, updates):
    for width in (*range(1, 19), 33, 64):
        weight = shifted(torch.ones(5, width, dtype=dtype, device=kernel_device)).requires_grad_()
        optimizer = sl.optim.Adam([weight], lr=0.25, eps=1e-30, amsgrad=True, updates=updates)
        signs = torch.randn(2, width).sign().to(weight)
        weight.grad = row_sparse([1, 4], 3 * signs, 5)
        optimizer.step()
        torch.testing.assert_close(weight, 1 - weight.grad.to_dense() / 12)
        assert optimizer.state[weight]["exp_avg"].dtype == torch.promote_types(dtype, torch.float32)


@pytest.mark.parametrize("updates", ["dense", "lazy"])
@pytest.mark.parametrize("width", [1, 7, 40])
def test_same_bits_at_every_thread_count(instruction_set, width, updates):
    runs = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        runs.append(Twins("AdamW", (9000, width), updates=updates).train(3).weight)
        assert_equal(runs[-1], runs[0])


def test_lazy_adam_is_sparse_adam(kernel_device):
    twins = Twins("Adam", (50, 9), kernel_device, updates="lazy", lr=0.01, eps=1e-2)
    theirs = torch.optim.SparseAdam([twins.oracle], lr=0.01, eps=1e-2)
    for fraction in (0.3, 0.0, 0.3, 0.3):
        twins.weight.grad = random_gradient(twins.weight, fraction)
        twins.oracle.grad = twins.weight.grad.cpu().double()
        twins.ours.step()
        theirs.step()
    twins.assert_same()


@pytest.mark.parametrize("name", NAMES)
def test_lazy_decay_reaches_only_touched_rows(device, name):
    twins = Twins(name, (4, 3), device, updates="lazy", lr=0.1, weight_decay=0.5)
    before = twins.weight.detach().clone()
    twins.step(row_sparse([2], torch.ones(1, 3, device=device), 4))
    assert_equal(twins.weight[[0, 1, 3]], before[[0, 1, 3]])
    torch.testing.assert_close(twins.weight[2].cpu(), twins.oracle[2].float())


@pytest.mark.parametrize(
    "flags", [{}, {"foreach": True}, {"fused": True}, {"fused": False}], ids=str
)
@pytest.mark.parametrize(("name", "options"), CONFIGURATIONS[2:6] + CONFIGURATIONS[7:], ids=str)
def test_a_whole_model_with_groups_a_scheduler_and_a_closure(name, options, flags):
    results = []
    for package, sparse_grad in ((sl.optim, True), (torch.optim, False)):
        model = mixed_model(torch.float64)
        model[0].sparse_grad = sparse_grad
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02}]
        optimizer = getattr(package, name)(groups, **options, **flags)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

        def closure(model=model):
            model.zero_grad()
            for _ in range(2):  # accumulation
                loss = model(batch_of([2, 3], 40)).square().sum()
                loss.backward()
            return loss

        for _ in range(4):
            loss = optimizer.step(closure)
            scheduler.step()
        results.append([loss, *model.parameters()])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", NAMES)
def test_grad_scaler_skips_a_step_that_overflows(name):
    scaled, plain = mixed_model(), mixed_model()
    optimizers = [getattr(sl.optim, name)(model.parameters()) for model in (scaled, plain)]
    scaler = torch.amp.GradScaler("cpu")
    for overflows in (False, True, False):
        x = batch_of([2, 3], 40)
        scaled.zero_grad()
        scaler.scale(scaled(x).sum()).backward()
        if overflows:
            scaled[0].weight.grad._values()[0] = torch.inf
        else:
            plain.zero_grad()
            plain(x).sum().backward()
            optimizers[1].step()
        scaler.step(optimizers[0])
        scaler.update()
    torch.testing.assert_close(list(scaled.parameters()), list(plain.parameters()))


def test_other_forms_of_gradient(device):
    twins = Twins("AdamW", (6, 3), device, lr=0.1)
    repeated = row_sparse([4, 1, 4], torch.randn(3, 3, device=device), 6)
    mislabelled = repeated.clone()._coalesced_(True)
    twins.step(repeated)
    twins.step(torch.randn(6, 3, device=device))
    twins.step(repeated.to_dense().to_sparse())
    twins.weight.grad, twins.oracle.grad = mislabelled, repeated.to_dense().cpu().double()
    twins.ours.step()
    twins.theirs.step()
    twins.assert_same()


@pytest.mark.parametrize(
    "make", [lambda: torch.ones(6), lambda: torch.ones(2, 3, 6).permute(2, 0, 1)]
)
def test_other_shapes_of_parameter(device, make):
    ours, theirs = make().to(device).requires_grad_(), make().requires_grad_()
    ours.grad = random_gradient(ours, 0.5)
    theirs.grad = ours.grad.to_dense().cpu()
    sl.optim.AdamW([ours], 0.1).step()
    torch.optim.AdamW([theirs], 0.1).step()
    torch.testing.assert_close(ours.cpu(), theirs)


def test_embedding_gradients(device):
    sparse = nn.Embedding(9, 4, sparse=True, device=device)
    dense = nn.Embedding.from_pretrained(sparse.weight.detach().clone(), freeze=False)
    for table, package in ((sparse, sl.optim), (dense, torch.optim)):
        optimizer = package.AdamW(table.parameters(), 0.1)
        for ids in ([3, 1, 3], [8]):
            optimizer.zero_grad()
            table(torch.tensor(ids, device=device)).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(sparse.weight, dense.weight)


@pytest.mark.parametrize("parameter", [0, 2])
def test_a_step_between_forward_and_backward_is_caught(parameter):
    model, x = mixed_model(), batch_of([2, 3], 40)
    optimizer = sl.optim.AdamW([model[parameter].weight])
    x.values.requires_grad_()
    model(x).sum().backward()
    out = model(x)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "options"), [CONFIGURATIONS[i] for i in (2, 5, 9)], ids=str)
def test_resuming_gives_the_uninterrupted_run(device, name, options, dtype):
    model, resumed = mixed_model(dtype).to(device), mixed_model(dtype).to(device)
    optimizer = getattr(sl.optim, name)(model.parameters(), **options)
    train(model, optimizer, range(3))
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    train(model, optimizer, range(3, 6))

    states = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    optimizer = getattr(sl.optim, name)(resumed.parameters())
    resumed.load_state_dict(states[0])
    optimizer.load_state_dict(states[1])
    train(resumed, optimizer, range(3, 6))
    for got, want in zip(resumed.parameters(), model.parameters(), strict=True):
        assert_equal(got, want)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capturable": True, "updates": "deferred"}, "not supported"),
        ({"differentiable": True}, "not supported"),
        ({"updates": "eager"}, "updates must be one of"),
        ({"lr": -1}, "learning rate"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        sl.optim.Adam([torch.ones(1)], **options)


FAULTS = {
    "row 23": lambda t, group: setattr(t.weight, "grad", row_sparse([23], t.weight.data[:1], 23)),
    "row -1": lambda t, group: setattr(t.weight, "grad", row_sparse([-1], t.weight.data[:1], 23)),
    "lr must be finite": lambda t, group: group.update(lr=float("nan")),
    "betas must be": lambda t, group: group.update(betas=(0.9, 1.0)),
    "not supported": lambda t, group: group.update(differentiable=True),
    "its exp_avg is": lambda t, group: t.ours.state[t.weight].update(exp_avg=torch.ones(5, 23)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_refused_step_changes_nothing(device, message):
    twins = Twins("AdamW", device=device).train(1)
    earlier = torch.ones(3, device=device, requires_grad=True)
    earlier.grad = torch.ones_like(earlier)
    twins.ours.add_param_group({"params": [earlier]})
    twins.ours.param_groups.reverse()
    FAULTS[message](twins, twins.ours.param_groups[1])
    before = copy.deepcopy([earlier.data, twins.weight.data, twins.ours.state_dict()["state"]])
    with pytest.raises((IndexError, ValueError), match=message):
        twins.ours.step()
    after = [earlier.data, twins.weight.data, twins.ours.state_dict()["state"]]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_every_element_of_a_dense_parameter_moves(name, dtype):
    weight = torch.ones(100, dtype=dtype, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    getattr(sl.optim, name)([weight], lr=0.5, weight_decay=0).step()
    torch.testing.assert_close(weight, torch.full_like(weight, 0.5))


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(("name", "options"), [CONFIGURATIONS[i] for i in (2, 4, 9)], ids=str)
def test_state_with_other_strides(name, options, is_sparse):
    twins = Twins(name, **options).train(2)
    state = twins.ours.state[twins.weight]
    state.update({key: value.T.contiguous().T for key, value in state.items() if key != "step"})
    gradient = random_gradient(twins.weight)
    twins.step(gradient if is_sparse else gradient.to_dense())
    twins.assert_same()


@pytest.mark.parametrize("updates", ["dense", "deferred"])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "AdamW"])
@pytest.mark.filterwarnings("ignore:deferral is off .* decay is coupled")
def test_schedules_that_end_a_rounding_below_zero(name, updates, defer_small_weights):
    rates = []
    for steps in range(3, 8):
        twins = Twins(name, updates=updates, lr=0.03, weight_decay=0.1)
        schedulers = [
            torch.optim.lr_scheduler.LinearLR(optimizer, end_factor=0, total_iters=steps)
            for optimizer in (twins.ours, twins.theirs)
        ]
        for _ in range(steps + 2):
            twins.train(1)
            for scheduler in schedulers:
                scheduler.step()
        rates.append(twins.ours.param_groups[0]["lr"])
        twins.assert_same()
    assert min(rates) < 0


@pytest.mark.parametrize("updates", ["dense", "deferred"])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("SGD", {"momentum": -1e-17}),
        ("SGD", {"weight_decay": -1e-17}),
        ("AdamW", {"weight_decay": -1e-17}),
        ("AdamW", {"betas": (-1e-17, 0.999)}),
    ],
    ids=str,
)
def test_other_numbers_a_rounding_below_zero(name, change, updates, defer_small_weights):
    options = {"momentum": 0.9} if name == "SGD" else {}
    twins = Twins(name, updates=updates, lr=0.03, **options).train(2)
    for optimizer in (twins.ours, twins.theirs):
        optimizer.param_groups[0].update(change)
    twins.train(4).assert_same()


@pytest.mark.parametrize(
    ("name", "option", "before", "after"),
    [
        *(("SGD", option, 0.5, 0.25) for option in ("lr", "dampening", "weight_decay")),
        *((name, "maximize", False, True) for name in NAMES),
        ("Adagrad", "lr_decay", 0.0, 0.5),
        ("AdamW", "weight_decay", 0.5, 0.25),
    ],
)
def test_an_option_that_is_changed_in_place_is_followed(name, option, before, after):
    models = mixed_model(), mixed_model()
    for model, is_in_place in zip(models, (False, True), strict=True):
        optimizer = getattr(sl.optim, name)(model.parameters())
        group = optimizer.param_groups[0]
        group["momentum"] = 0.5
        group[option] = torch.tensor(before) if is_in_place else before
        train(model, optimizer, range(2))
        group[option] = group[option].fill_(after) if is_in_place else after
        train(model, optimizer, range(2, 4))
    torch.testing.assert_close(*(model.state_dict() for model in models))
