"""16-bit parameters: float32 state, and updates that are right on average."""

import copy

import pytest
import torch
from support import assert_equal, batch_of
from twins import random_gradient

import sparse_linear as sl
from sparse_linear._core.arguments import DenseGradient, WeightAndMoments
from sparse_linear._core.reference import REFERENCE
from sparse_linear.optim._sgd import SgdRule

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.5}),
    ("Adagrad", {"lr": 3e-4}),
    ("Adagrad", {"lr": 3e-4, "rowwise": True}),
    ("Adam", {"updates": "lazy", "amsgrad": True}),
    ("AdamW", {"updates": "deferred"}),
    ("FTRL", {"lr": 3e-4}),
]
optimizers = pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)


def trained(weight, name, options, steps, form=torch.Tensor.to_dense):
    optimizer = getattr(sl.optim, name)([weight], **{"lr": 1e-4} | options)
    weight.grad = form(torch.ones_like(weight))
    for _ in range(steps):
        optimizer.step()
    return optimizer


@halves
@pytest.mark.parametrize(
    "flags", [{}, {"fused": True}, {"foreach": True}, {"fused": False}], ids=str
)
def test_a_tiny_dense_gradient_takes_a_step_of_the_right_length(device, dtype, flags):
    weight = torch.zeros(40, 8, dtype=dtype, device=device)
    optimizer = sl.optim.AdamW([weight], lr=2**-10, weight_decay=0, **flags)
    weight.grad = torch.full_like(weight, 1e-3)  # a thousandth of its square is zero in float16
    for _ in range(16):
        optimizer.step()
    assert optimizer.state[weight]["exp_avg_sq"].dtype == torch.float32
    assert weight.float().mean().item() == pytest.approx(-(2**-6), rel=1e-3)


@halves
@pytest.mark.parametrize(
    "form", [torch.Tensor.to_dense, lambda x: x.to_sparse(1)], ids=["dense", "sparse"]
)
@optimizers
def test_updates_too_small_for_the_type_add_up(name, options, form, dtype):
    narrow, wide = torch.ones(500, 40, dtype=dtype), torch.ones(500, 40, dtype=torch.float64)
    for weight in (narrow, wide):
        trained(weight, name, options, 50, form)
    assert 1 - narrow.double().mean().item() == pytest.approx(1 - wide.mean().item(), rel=0.05)


def test_a_table_of_ones_reaches_the_mean_of_float32():
    table = torch.ones(200, 16, dtype=torch.bfloat16)
    trained(table, "AdamW", {"lr": 1e-3, "weight_decay": 0}, 100)
    assert table.float().mean().item() == pytest.approx(0.9, abs=0.002)


@halves
@pytest.mark.parametrize("width", [1, 3, 8, 37])
@pytest.mark.parametrize("updates", ["dense", "lazy"])
def test_every_back_end_draws_the_same_rounding(kernel_device, dtype, width, updates):
    """Rates that are powers of two make the float32 result exact, subnormal ones included."""
    scales = 2.0 ** torch.randint(-22, 3, (60, 1))
    want = (torch.randn(60, width) * scales).to(dtype)
    got = want.to(kernel_device, copy=True)
    optimizer, steps = sl.optim.SGD([got], lr=2**-12, updates=updates), torch.zeros(())
    for _ in range(3):
        gradient = random_gradient(want, 0.7)
        got.grad = gradient.to(kernel_device)
        optimizer.step()
        dense, rule = DenseGradient(None, gradient.to_dense()), SgdRule(2**-12, 1, 0, 0, 1, False)
        REFERENCE.update(WeightAndMoments(want), dense, rule, False, steps)
    assert_equal(got, want)


@halves
def test_subnormal_weights_are_right_on_average(kernel_device, dtype):
    weight = torch.zeros(4000, dtype=dtype, device=kernel_device)
    trained(weight, "SGD", {"lr": 2**-26}, 1)
    assert weight.double().mean().item() == pytest.approx(-(2**-26), rel=0.1)


@halves
def test_rounding_leaves_alone_what_does_not_move(kernel_device, dtype):
    every = torch.arange(-(2**15), 2**15, 7).short().view(dtype)
    tiny = torch.finfo(torch.float32).tiny  # the kernels flush smaller numbers to zero
    every = torch.cat([every[~(every.float().abs() < tiny)], every.new_tensor([0, torch.inf])])
    weight = every.to(kernel_device, copy=True)
    trained(weight, "SGD", {}, 1, torch.zeros_like)
    assert_equal(weight, every)


@halves
@optimizers
def test_the_bits_repeat_at_every_thread_count_and_after_resuming(name, options, dtype):
    runs = []
    for threads, pause in ((1, 0), (2, 1), (5, 2)):
        torch.set_num_threads(threads)
        runs.append(weight := torch.ones(3000, 7, dtype=dtype))
        saved = copy.deepcopy(trained(weight, name, options, pause).state_dict())
        optimizer = getattr(sl.optim, name)([weight])
        optimizer.load_state_dict(saved)
        for _ in range(3 - pause):
            optimizer.step()
        assert_equal(weight, runs[0])


@halves
def test_state_from_torch_is_widened(dtype):
    layer = sl.SparseLinear(9, 4, dtype=dtype)
    layer(batch_of([2], 9)).sum().backward()
    (theirs := torch.optim.Adam(layer.parameters(), eps=1e-3)).step()
    (ours := sl.optim.Adam(layer.parameters())).load_state_dict(theirs.state_dict())
    for parameter in layer.parameters():
        want = theirs.state[parameter]["exp_avg"].float()
        torch.testing.assert_close(ours.state[parameter]["exp_avg"], want, rtol=0, atol=0)


@halves
def test_rounding_stays_random_when_the_count_of_steps_is_full(device, dtype):
    weight = torch.ones(50, 40, dtype=dtype, device=device)
    optimizer = trained(weight, "Adagrad", {"lr": 0.0}, 1)
    optimizer.state[weight]["step"].fill_(2**24 - 1)
    counts = []
    for _ in range(3):
        optimizer.step()
        counts.append(int(optimizer.state[weight]["step"]))
    assert counts == [2**24, 2**24 - 2**16, 2**24 - 2**16 + 1]
