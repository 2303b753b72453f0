"""Cases in which the quick way to the kernels could part from torch.optim."""

import pytest
import torch
from support import misaligned
from twins import Twins, random_gradient, row_sparse

import sparse_linear as sl
from sparse_linear.optim._updaters import Schedule

forms = pytest.mark.parametrize(
    "form", [torch.Tensor.to_dense, lambda x: x], ids=["dense", "sparse"]
)


@forms
@pytest.mark.parametrize(("name", "options"), [("Adam", {}), ("Adagrad", {"lr_decay": 0.5})])
def test_a_parameter_listed_twice(name, options, form):
    twins = Twins(name, lr=0.1, **options).train(1)
    twins.ours.param_groups[0]["params"] *= 2
    twins.theirs.param_groups[0]["params"] *= 2
    for _ in range(4):
        twins.step(form(random_gradient(twins.weight)))
    twins.assert_same()


@forms
@pytest.mark.parametrize("updates", ["dense", "deferred"])
@pytest.mark.parametrize("eps", [1e-30, 1e-20, 1e-18])
@pytest.mark.filterwarnings("ignore:deferral is off .* eps is near 0")
def test_adam_with_a_tiny_eps(eps, updates, form, defer_small_weights):
    twins = Twins("Adam", updates=updates, lr=0.01, eps=eps)
    for _ in range(4):
        twins.step(form(random_gradient(twins.weight).to_dense().sign().mul(1e-18).to_sparse(1)))
    torch.testing.assert_close(twins.weight.double(), twins.oracle, rtol=0, atol=1e-5)


@pytest.mark.parametrize("updates", ["dense", "deferred"])
@pytest.mark.filterwarnings("ignore:deferral is off .* not a contiguous")
def test_a_parameter_with_the_negation_bit(updates, defer_small_weights):
    twins = Twins("AdamW", lr=0.1)
    twins.weight = torch._neg_view(-twins.weight.detach())
    twins.ours = sl.optim.AdamW([twins.weight], 0.1, updates=updates)
    twins.train(4).assert_same()


@forms
@pytest.mark.parametrize("updates", ["dense", "deferred"])
@pytest.mark.parametrize("which", ["weight", "exp_avg", "step"])
@pytest.mark.filterwarnings("ignore:deferral is off .* a mapped file")
def test_a_tensor_that_starts_at_an_odd_byte(which, updates, form, defer_small_weights):
    twins = Twins("AdamW", updates=updates, lr=0.1).train(1)
    twins.ours.flush()
    tensor = twins.ours.state[twins.weight].get(which, twins.weight)
    tensor.data = misaligned(tensor.detach())
    for _ in range(3):
        twins.step(form(random_gradient(twins.weight)))
    twins.assert_same()


@pytest.mark.parametrize("shape", [(6,), (6, 4), (6, 4, 2)], ids=str)
@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: torch._neg_view(-x),
        lambda x: torch.stack([x, -x], -1)[..., 0],
        lambda x: x[:1].expand_as(x),
    ],
    ids=["negated", "strided", "expanded"],
)
def test_a_dense_gradient_in_any_layout(device, disguise, shape):
    got, want = (torch.ones(shape, device=device) for _ in range(2))
    got.grad = disguise(torch.randn(shape, device=device))
    want.grad = got.grad.resolve_neg().contiguous()
    for weight in (got, want):
        sl.optim.FTRL([weight], 0.1).step()
    assert (want != 1).all()
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_moments_with_swapped_leading_dimensions_are_refused():
    weight = torch.ones(4, 6, 2)
    weight.grad, optimizer = torch.ones_like(weight), sl.optim.Adam([weight])
    optimizer.step()
    optimizer.state[weight]["exp_avg"] = torch.ones(6, 4, 2)
    with pytest.raises(ValueError, match="its exp_avg is"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["SGD", "Adam", "Adagrad", "FTRL"])
def test_a_distributed_checkpoint_resumes_half_weights_exactly(tmp_path, name, dtype):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def train(model, optimizer):
        for step in range(4):
            optimizer.zero_grad()
            model(sl.multi_hot([[step, 7]], 9)).sin().sum().backward()
            optimizer.step()

    def state_of(model, optimizer):
        names = ("model_state_dict", "optim_state_dict")
        return dict(zip(names, get_state_dict(model, optimizer), strict=True))

    models = [sl.SparseLinear(9, 4, dtype=dtype, sparse_grad=True) for _ in range(2)]
    first, second = ((m, getattr(sl.optim, name)(m.parameters(), 0.1)) for m in models)
    train(*first)
    checkpoint.save(state_of(*first), checkpoint_id=tmp_path)
    checkpoint.load(state := state_of(*second), checkpoint_id=tmp_path)
    set_state_dict(*second, **state)
    for run in (first, second):
        train(*run)
    got, want = (state_of(*run)["optim_state_dict"]["state"] for run in (second, first))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    torch.testing.assert_close(*(m.state_dict() for m in models), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options", "steps"),
    [("SGD", {"momentum": 0.9}, 4), ("AdamW", {"weight_decay": 9.0}, 60)],
    ids=str,
)
def test_an_infinite_weight_stays_so_while_it_is_deferred(
    kernel_device, name, options, steps, defer_small_weights
):
    twins = Twins(name, device=kernel_device, updates="deferred", lr=0.1, **options)
    twins.weight.data[3] = twins.oracle.data[3] = -torch.inf
    for _ in range(steps):
        twins.step(row_sparse([1], torch.ones(1, 5, device=kernel_device), 23))
    assert twins.pending > 0
    twins.assert_same()


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "AdamW"])
@pytest.mark.parametrize("flags", [{}, {"fused": False}, {"foreach": True}], ids=str)
def test_a_float64_tensor_as_the_rate(real_device, name, flags):
    weights = [torch.ones(4, device=real_device) for _ in range(2)]
    for weight, lr in zip(weights, (0.25, torch.tensor(0.25, dtype=torch.float64)), strict=True):
        optimizer = getattr(sl.optim, name)([weight], **flags)
        weight.grad, optimizer.param_groups[0]["lr"] = torch.ones_like(weight), lr
        optimizer.step(), optimizer.step()
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "AdamW", "FTRL"])
@pytest.mark.filterwarnings("ignore:deferral is off .* torch.bfloat16")
def test_another_default_device_changes_nothing(device, name, dtype, defer_small_weights):
    x, weights = sl.multi_hot([[1, 3], [3]], 9).to(device), []
    for default in ("cpu", "meta"):
        torch.manual_seed(0)
        layer = sl.SparseLinear(9, 4, device=device, dtype=dtype, sparse_grad=True)
        with torch.device(default):
            options = {} if name == "FTRL" else {"updates": "deferred"}
            optimizer = getattr(sl.optim, name)(layer.parameters(), **options)
            for _ in range(2):
                layer(x).sum().backward()
                sl.optim.clip_grad_norm_(layer.parameters(), 0.5)
                sl.optim.clip_grad_value_(layer.parameters(), 0.1)
                optimizer.step()
                optimizer.load_state_dict(optimizer.state_dict())
                optimizer.zero_grad()
        weights.append(layer.weight)
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_parameters_that_are_stepped_at_different_times(monkeypatch, is_scheduled):
    worked_out, at = [], Schedule.at
    monkeypatch.setattr(Schedule, "at", lambda *given: worked_out.append(1) or at(*given))
    ours, theirs = ([torch.zeros(3, dtype=torch.float64) for _ in range(40)] for _ in range(2))
    optimizers = sl.optim.Adam(ours), torch.optim.Adam(theirs)
    taken = 0
    for step in range(150):
        for number, pair in enumerate(zip(ours, theirs, strict=True)):
            is_used = torch.rand(()) * 40 < number + 1
            pair[0].grad = pair[1].grad = torch.randn_like(pair[0]) if is_used else None
            taken += int(is_used)
        for optimizer in optimizers:
            if is_scheduled or step == 100:
                optimizer.param_groups[0]["lr"] = 1 / (step + 1)
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
    assert 0 < len(worked_out) < 3 * taken
