"""When deferral is off, why, and when it comes back."""

import copy
import gc
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import TORCHSCRIPT, batch_of
from torch import nn
from twins import Twins, behind, random_gradient

import sparse_linear as sl

pytestmark = pytest.mark.usefixtures("defer_small_weights")

LONGEST_WAIT = 18  # for the end of a habit to be noticed


def the_one_warning(work):
    with warnings.catch_warnings(record=True, action="always") as caught:
        work()
    (warning,) = caught
    return str(warning.message)


def moment_of(twins):
    return twins.ours.state[twins.weight]["exp_avg"]


VIEWS = {
    "detach": lambda t: t.weight.detach(),
    "data": lambda t: t.weight.data,
    "slice": lambda t: t.weight[3:],
    "numpy": lambda t: t.weight.detach().numpy(),
    "storage": lambda t: t.weight.untyped_storage(),
    "parameter": lambda t: nn.Parameter(t.weight),
    "slice of a state dict": lambda t: t.layer.state_dict()["weight"][3:],
    "transposed state dict": lambda t: t.layer.state_dict()["weight"].t_(),
    "moment": lambda t: moment_of(t).view(-1),
    "moment in numpy": lambda t: moment_of(t).numpy(),
    "moment by DLPack": lambda t: np.from_dlpack(moment_of(t)),
    "traced layer": lambda t: torch.jit.trace(t.layer, torch.eye(23)),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=TORCHSCRIPT) if "traced" in name else name for name in VIEWS]
)
@pytest.mark.slow
def test_the_full_pass_is_taken_while_there_is_a_view(name):
    twins = behind()
    view = VIEWS[name](twins)
    message = the_one_warning(lambda: twins.train(5))
    assert "deferral is off for a weight of shape (23, 5)" in message
    assert "shares" in message
    assert twins.pending == 0
    twins.assert_same()
    del view
    gc.collect()
    assert twins.train(2).pending == 2
    twins.assert_same()


def test_a_dlpack_of_a_state_dict_entry_counts_as_a_view():
    twins = behind()
    kept = twins.layer.state_dict()
    view = torch.from_dlpack(kept["weight"])
    assert "shares its memory" in the_one_warning(lambda: twins.train(3))
    twins.assert_same(view)


def test_memory_that_numpy_lends_counts_as_a_view():
    twins, array = Twins("AdamW", updates="deferred"), np.zeros((23, 5), np.float32)
    twins.weight.data = torch.from_numpy(array).copy_(twins.weight.detach())
    assert "NumPy lends its memory" in the_one_warning(lambda: twins.train(3))
    twins.assert_same(torch.from_numpy(array))


def test_kept_state_dicts_stay_true_while_deferral_goes_on():
    twins = Twins("AdamW", updates="deferred", lr=0.05)
    kept = [nn.Sequential(twins.layer).state_dict()["0.weight"]]
    kept.append(twins.train(3).layer.state_dict()["weight"])
    saved = twins.ours.state_dict()["state"][0]
    for view in kept:
        assert twins.train(4).pending == 4
        twins.assert_same(view)
    assert twins.train(4).pending == 4
    want = twins.theirs.state[twins.oracle]["exp_avg"].float()
    torch.testing.assert_close(saved["exp_avg"], want)


def test_the_state_dict_of_any_module_is_guarded_if_rows_were_behind():
    twins = behind()
    kept = nn.ParameterList([twins.weight]).state_dict()
    assert twins.train(3).pending == 3
    twins.assert_same(kept["0"])


@pytest.mark.parametrize("options", [{}, {"mmap": True}], ids=str)
@pytest.mark.parametrize("assign", [False, True])
def test_a_loaded_checkpoint_defers(tmp_path, options, assign):
    twins = behind()
    torch.save([twins.layer.state_dict(), twins.ours.state_dict()], tmp_path / "both.pt")
    assert twins.train(2).pending == 2
    layer = sl.SparseLinear(23, 5, False, sparse_grad=True)
    layer.load_state_dict(torch.load(tmp_path / "both.pt")[0], assign=assign)
    optimizer = sl.optim.AdamW(layer.parameters())
    optimizer.load_state_dict(kept := torch.load(tmp_path / "both.pt", **options)[1])
    layer.weight.grad = random_gradient(layer.weight)
    optimizer.step()
    assert (optimizer.pending_steps(layer.weight), len(kept)) == (1, 2)


def test_safetensors_saves_current_rows_and_deferral_goes_on(tmp_path):
    twins = behind()
    kept = twins.layer.state_dict()
    save_file(twins.train(3) and kept, tmp_path / "model")
    twins.assert_same(load_file(tmp_path / "model")["weight"])
    assert twins.train(2).pending == 2


def test_two_optimizers_that_share_moments():
    twins, other = behind(), behind()
    other.ours.load_state_dict(twins.ours.state_dict())
    other.theirs.load_state_dict(twins.theirs.state_dict())
    for each in (twins, other, twins):
        each.train(2)
    twins.assert_same(), other.assert_same()


HABITS = {
    "clamp_()": lambda t: (
        [w.data.clamp_(-0.2, 0.2) for w in (t.oracle,)]
        and torch.no_grad()(t.weight.clamp_)(-0.2, 0.2)
    ),
    ".data": lambda t: t.weight.data.norm(),
    "flush()": lambda t: t.ours.flush(),
    "eval()": lambda t: t.layer.eval(),
    "state_dict()": lambda t: t.layer.state_dict(),
    "__deepcopy__()": lambda t: copy.deepcopy(t.layer),
}


@pytest.mark.parametrize("name", HABITS)
def test_a_habit_turns_deferral_off_until_it_ends(name):
    twins, pending = behind(), []

    def train_with_habit():
        for _ in range(50):
            HABITS[name](twins)
            pending.append(twins.train(1).pending)

    assert f"every step needs all of it, for {name}" in the_one_warning(train_with_habit)
    assert pending == [1, 1] + ([0] * 16 + [1]) * 2 + [0] * 14
    assert twins.train(LONGEST_WAIT).pending > 0
    twins.assert_same()


def test_a_use_on_every_other_step_is_no_habit():
    twins = behind()
    for _ in range(10):
        twins.weight.norm()
        assert twins.train(2).pending == 2


def test_a_penalty_on_every_step_is_named_and_dense_layers_are_not():
    model = nn.Sequential(sl.SparseLinear(23, 5, sparse_grad=True), nn.Linear(5, 2))
    optimizer = sl.optim.AdamW(model.parameters(), updates="deferred")

    def train():
        for _ in range(8):
            optimizer.zero_grad()
            (model(batch_of([2], 23)).sum() + model[0].weight.square().sum()).backward()
            optimizer.step()

    message = the_one_warning(train)
    assert "(23, 5)" in message
    assert "a dense gradient" in message


def test_a_warning_made_an_error_comes_after_a_whole_step():
    twins, other = behind(), nn.Parameter(torch.zeros(2))
    twins.ours.add_param_group({"params": [other]})
    other.grad, view = torch.ones(2), twins.weight.detach()
    with pytest.raises(UserWarning, match="deferral is off"):
        twins.train(1)
    twins.theirs.step()
    twins.assert_same(view)
    assert other.all()
