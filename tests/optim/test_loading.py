"""What `load_state_dict` takes, what it turns round, and what it refuses."""

import copy
import pickle

import pytest
import torch
from support import ROOT
from torch import nn
from twins import Twins, row_sparse

import sparse_linear as sl

NEEDED = [
    ("AdamW", {"amsgrad": True}, ["exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step"]),
    ("Adagrad", {}, ["sum", "step"]),
    ("FTRL", {}, ["z", "n", "step"]),
]


def stepped(model, kind, **options):
    optimizer = kind(model.parameters(), **options)
    train(model, optimizer)
    return optimizer


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(12.0).view(3, 4)).sin().sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("name", "options", "key"), [(*rest, key) for *rest, keys in NEEDED for key in keys], ids=str
)
def test_part_of_a_state_is_refused_and_nothing_changes(name, options, key):
    optimizer = stepped(sl.SparseLinear(4, 2), getattr(sl.optim, name), **options)
    before, partial = (copy.deepcopy(optimizer.state_dict()) for _ in range(2))
    del partial["state"][1][key]
    partial["param_groups"][0]["lr"] = 5.0
    with pytest.raises(ValueError, match=rf"also needs \['{key}'\]"):
        optimizer.load_state_dict(partial)
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)


def test_a_step_refuses_a_state_that_has_lost_a_part():
    twins = Twins("Adam").train(2)
    del twins.ours.state[twins.weight]["exp_avg_sq"]
    with pytest.raises(ValueError, match=r"also needs \['exp_avg_sq'\]"):
        twins.ours.step()
    twins.assert_same()


@pytest.mark.parametrize(
    ("saver", "loader"), [("SGD", "Adam"), ("Adamax", "AdamW"), ("Adam", "SGD"), ("Adam", "FTRL")]
)
def test_another_optimizers_state_is_refused(saver, loader):
    layer, options = sl.SparseLinear(4, 2), {"momentum": 0.9} if saver == "SGD" else {}
    saved = stepped(layer, getattr(torch.optim, saver), **options).state_dict()
    with pytest.raises(ValueError, match="a parameter's state has"):
        getattr(sl.optim, loader)(layer.parameters()).load_state_dict(saved)


def test_the_state_of_another_shape_is_refused_as_it_loads():
    saved = stepped(sl.SparseLinear(4, 3), sl.optim.Adam).state_dict()
    with pytest.raises(ValueError, match=r"its exp_avg is \(4, 3\)"):
        sl.optim.Adam(sl.SparseLinear(4, 2).parameters()).load_state_dict(saved)


@pytest.mark.parametrize("package", [torch.optim, sl.optim])
def test_the_moments_of_an_nn_linear_are_transposed_as_its_weight_is(package):
    linear, layer = nn.Linear(4, 3), sl.SparseLinear(4, 3)
    theirs, ours = stepped(linear, package.AdamW), sl.optim.AdamW(layer.parameters())
    layer.load_state_dict(linear.state_dict())
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    train(linear, theirs), train(layer, ours)
    torch.testing.assert_close(layer.weight.T, linear.weight)


@pytest.mark.parametrize(
    "copied", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("package", [torch.optim, sl.optim])
def test_the_moments_of_a_square_nn_linear_are_refused(package, copied):
    saved = stepped(linear := nn.Linear(4, 4), package.AdamW).state_dict()
    layer = copied(sl.SparseLinear.from_linear(linear))
    with pytest.raises(ValueError, match=r"square weight .* sl\.convert"):
        sl.optim.AdamW(layer.parameters()).load_state_dict(saved)
    sl.optim.AdamW(linear.parameters()).load_state_dict(saved)


def test_the_moments_of_a_square_layer_are_refused_for_an_nn_linear():
    saved = stepped(layer := sl.SparseLinear(4, 4), sl.optim.AdamW).state_dict()
    with pytest.raises(ValueError, match="saved for a square SparseLinear"):
        sl.optim.AdamW(layer.to_linear().parameters()).load_state_dict(saved)


@pytest.mark.parametrize("way", ["ours", "through torch", "vouched for"])
def test_a_square_layer_resumes(way):
    layer = sl.SparseLinear(4, 4)
    first = stepped(layer, torch.optim.AdamW if way == "vouched for" else sl.optim.AdamW)
    twin, saved = copy.deepcopy([layer, first.state_dict()])
    if way == "through torch":
        (theirs := torch.optim.AdamW(twin.parameters())).load_state_dict(saved)
        saved = theirs.state_dict()
    elif way == "vouched for":
        saved["in_by_out"] = [0]
    (second := sl.optim.AdamW(twin.parameters())).load_state_dict(saved)
    train(layer, first), train(twin, second)
    torch.testing.assert_close(twin.weight, layer.weight)


def test_hooks_run_before_the_dict_is_read_and_after_it_is_loaded():
    layer = sl.SparseLinear(4, 2, dtype=torch.bfloat16)
    saved, seen = stepped(layer, sl.optim.Adam).state_dict(), []
    optimizer = sl.optim.Adam(layer.parameters())
    optimizer.register_load_state_dict_pre_hook(lambda _, given: given["inner"])
    optimizer.register_load_state_dict_post_hook(
        lambda o: seen.append(o.state[layer.weight].copy())
    )
    optimizer.load_state_dict({"inner": saved})
    torch.testing.assert_close(seen, [saved["state"][0]], rtol=0, atol=0)


def test_a_pre_hook_can_change_the_moments():
    layer = sl.SparseLinear(4, 2, dtype=torch.bfloat16)
    optimizer = stepped(layer, sl.optim.Adam)
    optimizer.register_load_state_dict_pre_hook(lambda _, given: given | {"state": {}})
    optimizer.load_state_dict(optimizer.state_dict())
    assert not optimizer.state


def test_state_passes_to_and_from_torch():
    twins = Twins("AdamW", dtype=torch.float64, lr=0.1).train(3)
    ours, theirs = copy.deepcopy([twins.ours.state_dict(), twins.theirs.state_dict()])
    twins.ours.load_state_dict(theirs)
    twins.theirs.load_state_dict(ours)
    twins.train(3).assert_same()


def test_the_released_checkpoint_format_loads():
    weight = torch.zeros(3, 2, requires_grad=True)
    optimizer = sl.optim.AdamW([weight])
    optimizer.load_state_dict(torch.load(ROOT / "tests/fixtures/adamw_v1.pt", weights_only=True))
    # It has had one step at a rate of 0.5, with a gradient of ones in row 1.
    weight.grad = row_sparse([1], torch.ones(1, 2), 3)
    optimizer.step()
    assert (optimizer.param_groups[0]["updates"], optimizer.state[weight]["step"]) == (
        "deferred",
        2,
    )
    torch.testing.assert_close(weight, -0.5 * weight.grad.to_dense())
