"""With no flush(), every way to read or write a deferred weight gives the dense run."""

import contextlib
import copy
import inspect
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import COMPILER_WARNINGS, TORCHSCRIPT, batch_of
from torch import Tensor, nn
from torch.optim import swa_utils
from torch.testing import assert_close
from twins import behind
from uses import UNSEEN, USES, saved_and_loaded

import sparse_linear as sl
from sparse_linear._deferred.uses import MAKES_ONE_LIKE_IT, NEEDS_NO_ELEMENTS, UNANNOUNCED_METHODS

pytestmark = [
    pytest.mark.usefixtures("defer_small_weights"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf"),
]

REACHED_THROUGH = {
    "weight": lambda t, kept: (t.weight, t.oracle),
    "kept state dict": lambda t, kept: (kept["weight"], t.oracle.detach()),
    "moment": lambda t, kept: (
        t.ours.state[t.weight]["exp_avg"],
        t.theirs.state[t.oracle]["exp_avg"],
    ),
}


def assert_near(got, want):
    assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("place", REACHED_THROUGH)
@pytest.mark.parametrize("use", USES)
def test_a_use_and_the_steps_after_it_equal_the_dense_run(use, place):
    torch.compiler.reset()
    twins = behind(dtype=torch.float64)
    kept = twins.layer.state_dict() if place == "kept state dict" else None
    assert twins.train(2).pending >= 2
    ours, theirs = REACHED_THROUGH[place](twins, kept)
    with torch.no_grad():
        assert_near(USES[use](ours), USES[use](theirs))
    assert type(twins.weight) is nn.Parameter
    if place == "kept state dict" and use in ("data =", "set_"):
        return  # it has left the weight
    assert twins.train(3).pending == 3
    assert_near(twins.weight, twins.oracle)


@pytest.mark.parametrize("place", ["weight", "moment"])
def test_another_process_gets_current_rows_from_then_on(place):
    twins = behind(dtype=torch.float64)
    ours, theirs = REACHED_THROUGH[place](twins, None)
    received = pickle.loads(ForkingPickler.dumps(ours))
    with pytest.warns(UserWarning, match="another process"):
        assert twins.train(3).pending == 0
    assert_near(received, theirs)


@TORCHSCRIPT
def test_jit_trace_asks_for_a_flush():
    twins = behind(dtype=torch.float64)
    with pytest.raises(RuntimeError, match=r"Call optimizer\.flush"):
        torch.jit.trace(lambda x: x * 2, twins.weight)
    twins.train(2).ours.flush()
    assert_near(torch.jit.trace(lambda x: x * 2, twins.weight)(twins.weight), twins.oracle * 2)


def test_a_guarded_weight_describes_its_real_memory():
    weight = behind().weight
    assert (weight.stride(), weight.is_contiguous()) == ((5, 1), True)
    assert torch.empty_like(weight).is_contiguous()
    assert type(weight) is not nn.Parameter


def test_copies_have_the_plain_class():
    for make in (copy.deepcopy, copy.copy, saved_and_loaded, nn.Parameter, lambda w: type(w)()):
        assert type(make(behind().weight)) is nn.Parameter


def test_every_tensor_method_is_seen_or_known_to_be_harmless():
    """PyTorch lists the methods for which it calls no `__torch_function__`."""
    only_raise = {"cholesky", "eig", "lstsq", "qr", "solve", "symeig", "reinforce"}
    ignored = torch.overrides.get_ignored_functions()
    names = [name for name in dir(Tensor) if not name.startswith("_")]
    names = [name for name in names if callable(m := getattr(Tensor, name)) and m in ignored]
    assert "as_subclass" in names
    arguments = {
        "as_subclass": [Tensor],
        "new_tensor": [1],
        "to_padded_tensor": [0.0],
        "to_sparse_bsc": [1],
        "to_sparse_bsr": [1],
        "unflatten": [0, (1, 23)],
    }
    for name in {*names, *UNANNOUNCED_METHODS} - only_raise:
        if getattr(Tensor, name) in NEEDS_NO_ELEMENTS | MAKES_ONE_LIKE_IT:
            continue
        twins = behind()
        with torch.no_grad(), contextlib.suppress(RuntimeError, TypeError):
            getattr(twins.weight, name)(*arguments.get(name, ()))
        assert twins.pending == 0, name


def test_every_attribute_that_gives_elements_is_seen():
    twins = behind()
    for name, attribute in inspect.getmembers(Tensor, inspect.isgetsetdescriptor):
        if attribute.__get__ in NEEDS_NO_ELEMENTS and "grad" not in name:
            assert not isinstance(getattr(twins.weight, name), Tensor), name
    assert twins.pending == 4


@pytest.mark.parametrize("sparse_grad", [True, False])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_usual_loop_never_flushes(set_to_none, sparse_grad):
    model = nn.Sequential(sl.SparseLinear(23, 5, sparse_grad=sparse_grad), nn.Linear(5, 1))
    weight = model[0].weight
    optimizer = sl.optim.AdamW(model.parameters(), updates="deferred")
    scheduler, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 2), torch.amp.GradScaler("cpu")
    for step in range(1, 7):
        (model if step % 2 else optimizer).zero_grad(set_to_none)
        model.train().requires_grad_()
        with torch.autocast("cpu"):
            loss = model(batch_of([2, 1], 23)).float().square().mean()
        torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        scaler.scale(loss).backward(inputs=list(model.parameters()) if step % 2 else None)
        scaler.unscale_(optimizer)
        sl.optim.clip_grad_norm_(model.parameters(), 1.0)
        sl.optim.clip_grad_value_(model.parameters(), 1.0)
        scaler.step(optimizer), scaler.update(), scheduler.step()
        with torch.inference_mode():
            model(batch_of([2], 23))
        assert f"{loss.item()} {model} {optimizer} {weight.grad}"
        assert (len(weight), weight.numel(), weight.dtype) == (23, 115, torch.float32)
        assert torch.zeros_like(weight).to(weight).type_as(weight).shape == weight.shape
        assert isinstance(weight, nn.Parameter)
        assert optimizer.pending_steps(weight) == step
    optimizer.flush()
    assert (type(weight), optimizer.pending_steps(weight)) == (nn.Parameter, 0)
    assert {type(moment) for moment in optimizer.state[weight].values()} == {Tensor}


def averaged(model):
    average = swa_utils.AveragedModel(model)
    return lambda: average.update_parameters(model) or average.module[0].weight


def moving_average(model):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    return lambda: average.update_parameters(model) or average.module[0].weight


def lookahead(model):
    slow = model[0].weight.detach().clone()
    return lambda: model[0].weight.data.copy_(slow.lerp_(model[0].weight.data, 0.5)).clone()


def penalized(model):
    return lambda: (model[0].weight.abs().sum() + model[0].weight.square().sum()).backward()


def tied_later(model):
    def look_up():
        table = nn.Embedding(23, 5, dtype=torch.float64)
        table.weight = model[0].weight
        return table(torch.arange(23)).detach()

    return look_up


def compiled_earlier(model):
    norm = torch.compile(lambda: model[0].weight.square().sum(), backend="aot_eager")
    norm(), norm()
    return norm


@pytest.mark.parametrize(
    "recipe", [averaged, moving_average, lookahead, penalized, tied_later, compiled_earlier]
)
def test_training_recipes(recipe):
    def run(kind, sparse_grad, **options):
        torch.manual_seed(0)
        model = nn.Sequential(sl.SparseLinear(23, 5, dtype=torch.float64, sparse_grad=sparse_grad))
        optimizer, now_and_then = kind(model.parameters(), 0.02, **options), recipe(model)
        seen = []
        for step in range(1, 29):
            optimizer.zero_grad()
            model(batch_of([2, 1], 23)).sin().sum().backward()
            if step % 5 == 0:
                seen.append(
                    copy.deepcopy(result.detach()) if (result := now_and_then()) is not None else 0
                )
            optimizer.step()
        return optimizer, model[0].weight, seen

    optimizer, *got = run(sl.optim.AdamW, True, updates="deferred")
    assert optimizer.pending_steps(got[0]) >= 3
    assert_close(got, run(torch.optim.AdamW, False)[1:], rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:The PyTorch API of nested")
@pytest.mark.parametrize("name", UNSEEN)
def test_what_the_guard_cannot_see_is_never_plausible_and_stale(name):
    twins = behind(dtype=torch.float64)
    with torch.no_grad():
        assert UNSEEN[name](twins.weight).isnan().all()
        assert_near(UNSEEN[name](twins.weight.detach()).double(), twins.oracle)


@COMPILER_WARNINGS
@pytest.mark.slow
def test_compiled_training_under_a_default_device():
    torch.compiler.reset()
    layers = [behind().layer]
    layers.append(copy.deepcopy(layers[0]))
    batches = [batch_of([3, 2], 23) for _ in range(3)]
    for layer, call in zip(
        layers, (torch.compile(layers[0], backend="aot_eager"), layers[1]), strict=True
    ):
        optimizer = sl.optim.AdamW(layer.parameters(), 0.1, updates="deferred")
        with torch.device("cpu"):
            for x in batches:
                optimizer.zero_grad()
                call(x).sin().sum().backward()
                optimizer.step()
        assert optimizer.pending_steps(layer.weight) > 0
    torch.testing.assert_close(*(layer.weight for layer in layers))
