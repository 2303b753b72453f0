"""sl.convert changes nothing about a model's training but its speed."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from support import assert_equal, batch_of, densified
from torch import nn

import sparse_linear as sl


def new_model(width=5):
    body = nn.Sequential(nn.Linear(5, width), nn.Tanh())
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(width, 2))).double()


def backward(model, x):
    is_sparse = isinstance(model.body[0], sl.SparseLinear)
    model(x if is_sparse else densified(x)).sin().sum().backward()


def train(model, optimizer, batches):
    for x in batches:
        backward(model, x)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.usefixtures("defer_small_weights")
@pytest.mark.parametrize("width", [5, 3])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {"amsgrad": True}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.Adagrad, {}),
        (torch.optim.NAdam, {}),
        (torch.optim.Adafactor, {}),
        (sl.optim.AdamW, {"updates": "deferred"}),
        (sl.optim.FTRL, {"l1": 0.01}),
    ],
)
def test_training_goes_on(width, kind, options):
    batches = [batch_of([1, 2], 5) for _ in range(6)]
    models = [model := new_model(width), copy.deepcopy(model)]
    for model, is_converted in zip(models, (True, False), strict=True):
        optimizer = kind(model.parameters(), lr=0.1, **options)
        train(model, optimizer, batches[:2])
        backward(model, batches[2])  # a gradient that is still being accumulated
        if is_converted:
            is_ours = kind.__module__.startswith("sparse_linear")
            assert sl.convert(model, "body.0", optimizer=optimizer, sparse_grad=is_ours) is model
            assert len(optimizer.state_dict()["state"]) == 4
        train(model, optimizer, batches[3:])
    torch.testing.assert_close(models[0].body[0].weight.T, models[1].body[0].weight)
    torch.testing.assert_close(models[0].body[0].bias, models[1].body[0].bias)


def test_what_is_kept(real_device):
    model = new_model().to(real_device, torch.bfloat16).eval()
    model.head.weight.requires_grad_(False)
    old, seed = model.head, torch.get_rng_state()
    sl.convert(model, "head", "body.0", "head", sparse_grad=True)
    assert_equal(model.head.weight, old.weight.T)
    assert (model.head.weight.dtype, model.head.weight.device) == (torch.bfloat16, real_device)
    assert [p.requires_grad for p in model.parameters()] == [True, True, False, True]
    assert (model.head.training, model.head.sparse_grad) == (False, True)
    assert torch.equal(torch.get_rng_state(), seed)
    assert sl.convert(new_model().to("meta"), "head").head.weight.is_meta
    with torch.inference_mode():
        served = new_model()
    assert type(sl.convert(served, "head").head) is sl.SparseLinear


def tie(model):
    model.table = nn.Embedding(2, 5)
    model.table.weight = model.head.weight


def tie_by_memory(model):
    model.other = nn.Parameter(model.head.weight.detach().T[1:])


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("haed", None, ValueError, r"no submodule 'haed'.*\['body.0', 'head'\]"),
        ("body", None, TypeError, "is a Sequential"),
        ("", None, ValueError, "from_linear"),
        (["head"], None, TypeError, "must be a str"),
        ("head", tie, ValueError, "tied to 'table.weight'"),
        ("head", tie_by_memory, ValueError, "tied to 'other'"),
        ("head", lambda m: m.add_module("again", m.head), ValueError, "tied to 'again.weight'"),
        ("head", lambda m: m.head.register_forward_hook(print), ValueError, "hooks"),
        ("head", lambda m: m.head.weight.register_hook(print), ValueError, "hooks"),
        ("head", lambda m: nn.utils.parametrizations.weight_norm(m.head), TypeError, "not a plain"),
    ],
)
def test_a_refusal_changes_nothing(name, spoil, error, message):
    model = new_model()
    if spoil is not None:
        spoil(model)
    optimizer = torch.optim.AdamW(model.parameters())
    before = [*model.modules(), *optimizer.param_groups[0]["params"]]
    with pytest.raises(error, match=message):
        sl.convert(model, "body.0", name, optimizer=optimizer)
    after = [*model.modules(), *optimizer.param_groups[0]["params"]]
    assert [*map(id, after)] == [*map(id, before)]


def test_optimizers_whose_steps_would_change_are_refused():
    model = new_model()
    rowwise = sl.optim.Adagrad(model.parameters(), rowwise=True)
    train(model, rowwise, [batch_of([1, 2], 5)])
    for optimizer in (rowwise, torch.optim.LBFGS(model.parameters())):
        with pytest.raises((TypeError, ValueError), match="then make the optimizer"):
            sl.convert(model, "body.0", optimizer=optimizer)
    assert type(model.body[0]) is nn.Linear


@pytest.mark.usefixtures("defer_small_weights")
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("width", [5, 3])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.SGD, {"foreach": True}),
        (sl.optim.AdamW, {"updates": "deferred"}),
    ],
)
def test_an_optimizer_that_was_left_out_raises(steps, width, kind, options):
    model, x = new_model(width), batch_of([1, 2], 5)
    given, left_out = (kind(model.parameters(), lr=0.1, **options) for _ in range(2))
    train(model, left_out, [x] * steps)
    sl.convert(model, "body.0", optimizer=given if steps else None)
    backward(model, x)
    before = copy.deepcopy(model.state_dict())
    uses = (left_out.step, left_out.zero_grad, copy.deepcopy(left_out).step)
    for use in (*uses, lambda: pickle.dumps(left_out)):
        with pytest.raises(ValueError, match=r"weight of 'body.0'.*optimizer="):
            use()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_nothing_else_trains_the_old_weight():
    model, x = new_model(), torch.ones(1, 5).double()
    old, parameters, loss = model.body[0], list(model.parameters()), model(x).sum()
    sl.convert(model, "body.0")
    for use in (loss.backward, lambda: nn.utils.clip_grad_norm_(parameters, 1)):
        with pytest.raises(ValueError, match="must also be made afterwards"):
            use()
    for layer in (old, model.body[0]):  # but the old module is still there to compare with
        layer(x).square().sum().backward()
    torch.testing.assert_close(old.weight.grad.T, model.body[0].weight.grad)


def muon_steps(model, optimizer):
    """How far two steps move the weight, in nn.Linear's layout."""
    layer = model[0]
    start, x = layer.weight.detach().clone(), torch.eye(layer.in_features)[:4]
    for _ in range(2):
        optimizer.zero_grad()
        (model(x) - torch.eye(4, layer.out_features)).square().sum().backward()
        optimizer.step()
    return layer.weight - start if type(layer) is nn.Linear else (layer.weight - start).T


@pytest.mark.parametrize("shape", [(400, 4), (4, 9)], ids=str)
def test_the_advice_on_muon_gives_the_steps_of_linear(shape):
    dense = nn.Sequential(nn.Linear(*shape, bias=False))
    model, scale = copy.deepcopy(dense), 5 / shape[0] ** 0.5
    advice = rf"match_rms_adamw.*multiply that group's lr by {scale:g}"
    with pytest.raises(ValueError, match=advice):
        sl.convert(model, "0", optimizer=torch.optim.Muon(model.parameters()))
    sl.convert(model, "0")
    for made in (model, pickle.loads(pickle.dumps(model)), nn.Sequential(sl.SparseLinear(*shape))):
        with pytest.raises(ValueError, match=advice):
            muon_steps(made, torch.optim.Muon([made[0].weight]))
    advised = torch.optim.Muon(
        model.parameters(), 0.01 * scale, 0.5 / scale, adjust_lr_fn="match_rms_adamw"
    )
    want = muon_steps(dense, torch.optim.Muon(dense.parameters(), 0.01, 0.5))
    torch.testing.assert_close(muon_steps(model, advised), want)


@pytest.mark.parametrize(("shape", "adjustment"), [((9, 4), "match_rms_adamw"), ((4, 4), None)])
def test_a_muon_that_suits_both_layouts_goes_on(shape, adjustment):
    torch.manual_seed(0)
    models, steps = [model := nn.Sequential(nn.Linear(*shape, False)), copy.deepcopy(model)], []
    for model in models:
        optimizer = torch.optim.Muon(model.parameters(), 0.01, adjust_lr_fn=adjustment)
        muon_steps(model, optimizer)
        if model is models[0]:
            sl.convert(model, "0", optimizer=optimizer)
        steps.append(muon_steps(model, optimizer))
    assert (steps[0] - steps[1]).norm() < 0.05 * steps[1].norm()  # Muon works in bfloat16
