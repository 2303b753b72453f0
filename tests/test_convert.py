"""sl.convert changes nothing about a model's training but its speed."""

import copy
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
