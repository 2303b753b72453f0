"""Cases in which the quick way to the kernels could part from torch.optim."""

import pytest
import torch
from twins import Twins, random_gradient

import sparse_linear as sl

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
def test_adam_with_a_tiny_eps(eps, updates, form, defer_small_weights):
    twins = Twins("Adam", updates=updates, lr=0.01, eps=eps)
    for _ in range(4):
        twins.step(form(random_gradient(twins.weight).to_dense().sign().mul(1e-18).to_sparse(1)))
    torch.testing.assert_close(twins.weight.double(), twins.oracle, rtol=0, atol=1e-5)


@pytest.mark.parametrize("updates", ["dense", "deferred"])
def test_a_parameter_with_the_negation_bit(updates, defer_small_weights):
    twins = Twins("AdamW", lr=0.1)
    twins.weight = torch._neg_view(-twins.weight.detach())
    twins.ours = sl.optim.AdamW([twins.weight], 0.1, updates=updates)
    twins.train(4).assert_same()


def test_moments_with_swapped_leading_dimensions_are_refused():
    weight = torch.ones(4, 6, 2)
    weight.grad, optimizer = torch.ones_like(weight), sl.optim.Adam([weight])
    optimizer.step()
    optimizer.state[weight]["exp_avg"] = torch.ones(6, 4, 2)
    with pytest.raises(ValueError, match="its exp_avg is"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["Adam", "Adagrad", "FTRL"])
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
