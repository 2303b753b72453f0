"""With no flush(), every way to read or write a deferred weight gives the dense run."""

import contextlib
import copy
import inspect
import io
import pickle
import re
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import COMPILER_WARNINGS, ROOT, batch_of
from torch import Tensor, func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import swa_utils
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import behind

import sparse_linear as sl
from sparse_linear._deferred.uses import MAKES_ONE_LIKE_IT, NEEDS_NO_ELEMENTS, UNANNOUNCED_METHODS

pytestmark = [
    pytest.mark.usefixtures("defer_small_weights"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf"),
]

SHAPE = (23, 5)


def ones():
    return torch.ones(SHAPE, dtype=torch.float64)


def saved_and_loaded(w):
    torch.save(w, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def assigned(w):
    target = ones()
    target[:] = w
    return target


def dual(w):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.make_dual(ones(), w).sin().detach() * w


def copied_between_gpus(w):
    def copy_unseen(tensors, *_):
        return [[Tensor._make_subclass(Tensor, tensor).clone() for tensor in tensors]]

    with mock.patch("torch._C._broadcast_coalesced", copy_unseen, create=True):
        return nn.parallel.comm.broadcast_coalesced([w], [0])[0][0]


def seeded(initialize):
    return lambda w: torch.manual_seed(1) and initialize(w)


class Subclass(Tensor):
    pass


USES = {
    "clone": lambda w: w.clone(),
    "norm": lambda w: torch.linalg.vector_norm(w),
    "operator": lambda w: 1 - w,
    "keyword": lambda w: torch.add(ones(), other=w),
    "list": lambda w: torch.cat([ones(), w]),
    "foreach": lambda w: torch._foreach_norm([w])[0],
    "aten": lambda w: torch.ops.aten.mul.Tensor(ones(), w),
    "index": lambda w: w[3:].clone(),
    "iteration": lambda w: torch.stack(list(w)),
    "assigned": assigned,
    "copied": lambda w: ones().copy_(w),
    "transposed": lambda w: w.T.clone(),
    "data": lambda w: w.data.clone(),
    "tolist": lambda w: torch.tensor(w.tolist()),
    "numpy": lambda w: torch.tensor(w.detach().numpy()),
    "forced numpy": lambda w: torch.tensor(w.numpy(force=True)),
    "storage": lambda w: ones().set_(w.untyped_storage()).clone(),
    "repr": lambda w: torch.tensor([float(n) for n in re.findall(r"-?\d\.\d+", repr(w))]).round(
        decimals=0
    ),
    "embedding": lambda w: F.embedding(torch.arange(23), w),
    "sparse": lambda w: w.to_sparse_csr().to_dense(),
    "subclass": lambda w: w.as_subclass(Subclass).clone().as_subclass(Tensor),
    "beside a subclass": lambda w: (ones().as_subclass(Subclass) * w).as_subclass(Tensor),
    "deepcopy": copy.deepcopy,
    "copy": lambda w: copy.copy(w).clone(),
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "save": saved_and_loaded,
    "DataParallel": copied_between_gpus,
    "parameter": lambda w: nn.Parameter(w).clone(),
    "its own type": lambda w: type(w)(w.data).clone(),
    "vector": lambda w: nn.utils.parameters_to_vector([w]),
    "bias": lambda w: sl.addmm(w, sl.as_batch(torch.eye(23)), ones()),
    "func.grad": func.grad(lambda w: w.square().sum()),
    "func.vmap": func.vmap(torch.sin),
    "func.jvp": lambda w: func.jvp(torch.sin, (w,), (ones(),))[1],
    "func.jacrev": func.jacrev(lambda w: w.square().sum(0)),
    "functionalize": func.functionalize(torch.sin),
    "captured by vmap": lambda w: func.vmap(lambda x: x * w)(torch.ones(2)),
    "forward AD": dual,
    "make_fx": lambda w: make_fx(lambda w: w.sin())(w)(ones()) * w,
    "checkpoint": lambda w: checkpoint(torch.sin, w, use_reentrant=False),
    "compile": lambda w: torch.compile(lambda w: w.sin(), backend="aot_eager")(w),
    "clamp_": lambda w: w.clamp_(-0.02, 0.02),
    "data.clamp_": lambda w: w.data.clamp_(-0.02, 0.02).clone(),
    "data =": lambda w: setattr(w, "data", ones()) or w,
    "set_": lambda w: w.set_(ones()),
    "item =": lambda w: w.__setitem__(2, 1.0) or w,
    "out": lambda w: torch.mul(ones(), 2, out=w),
    "foreach in place": lambda w: torch._foreach_mul_([w], 0.5)[0],
    "init.normal_": seeded(nn.init.normal_),
    "init.orthogonal_": seeded(nn.init.orthogonal_),
    "init.xavier_uniform_": seeded(nn.init.xavier_uniform_),
}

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
    assert twins.train(3).pending == 0
    assert_near(received, theirs)


def test_jit_trace_asks_for_a_flush():
    twins = behind(dtype=torch.float64)
    with pytest.raises(RuntimeError, match=r"Call optimizer\.flush"):
        torch.jit.trace(lambda x: x * 2, twins.weight)
    twins.train(2).ours.flush()
    assert_near(torch.jit.trace(lambda x: x * 2, twins.weight)(twins.weight), twins.oracle * 2)


def test_copies_have_the_plain_class():
    for make in (copy.deepcopy, copy.copy, saved_and_loaded, nn.Parameter, lambda w: type(w)()):
        assert type(make(behind().weight)) is nn.Parameter


def test_every_tensor_method_is_seen_or_known_to_be_harmless():
    """PyTorch lists the methods for which it calls no `__torch_function__`."""
    only_raise = {"eig", "lstsq", "solve", "symeig", "reinforce"}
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


@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_usual_loop_never_flushes(set_to_none):
    model = nn.Sequential(sl.SparseLinear(23, 5, sparse_grad=True), nn.Linear(5, 1))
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


class Unchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x


def given_as_data(w):
    other = ones()
    other.data = w
    return other


def sent_backward(w):
    leaf = ones().requires_grad_()
    with torch.enable_grad():
        (leaf * 1).backward(w)
    return leaf.grad


def scripted(w):
    return torch.jit.CompilationUnit("def copy(w):\n  return w.clone()\n").copy(w)


def with_subclasses_disabled(w):
    with torch._C.DisableTorchFunctionSubclass():
        return w.clone()


# By their names in the manual.
UNSEEN = {
    "torch.tensor(w)": torch.tensor,
    "torch.as_tensor(w, dtype)": lambda w: torch.as_tensor(w, dtype=torch.float32),
    "torch.asarray(w, copy=True)": lambda w: torch.asarray(w, copy=True, requires_grad=False),
    "torch.Tensor(w)": torch.DoubleTensor,
    "Variable(w)": torch.autograd.Variable,
    "nested_tensor([w])": lambda w: torch.nested.nested_tensor([w])[0],
    "sparse_coo_tensor(indices, w)": lambda w: torch.sparse_coo_tensor([range(23)], w).to_dense(),
    "other.new_tensor(w)": lambda w: ones().new_tensor(w),
    "other.new(w)": lambda w: ones().new(w),
    "other.data = w": given_as_data,
    "other.set_(w)": lambda w: ones().set_(w),
    "Tensor.as_subclass(w, cls)": lambda w: Tensor.as_subclass(w, Tensor),
    "Tensor._make_subclass(cls, w)": lambda w: Tensor._make_subclass(Tensor, w),
    "to_dlpack(w)": lambda w: torch.from_dlpack(torch.utils.dlpack.to_dlpack(w)),
    "out.backward(w)": sent_backward,
    "autograd.grad(out, inputs, w)": torch.enable_grad()(
        lambda w: torch.autograd.grad((leaf := ones().requires_grad_()) * 1, leaf, w)[0]
    ),
    "torch.jit": scripted,
    "autograd.Function": Unchanged.apply,
    "DisableTorchFunctionSubclass": with_subclasses_disabled,
}


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:The PyTorch API of nested")
@pytest.mark.parametrize("name", UNSEEN)
def test_what_the_guard_cannot_see_is_right_given_detach(name):
    twins = behind(dtype=torch.float64)
    with torch.no_grad():
        assert (UNSEEN[name](twins.weight) - twins.oracle).abs().max() > 0.01
        assert_near(UNSEEN[name](twins.weight.detach()).double(), twins.oracle)


def test_the_manual_lists_exactly_what_the_guard_cannot_see():
    manual = (ROOT / "docs/optimizers.md").read_text()
    section = manual.partition("### What still needs a flush")[2].partition("\n#")[0]
    listed = re.findall(r"`(.+?)`", section[section.index("\n- ") :])
    assert sorted(listed) == sorted(UNSEEN)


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
