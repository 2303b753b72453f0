"""FTRL and row-wise Adagrad, against float64 NumPy written from their definitions."""

import copy
import io

import numpy as np
import pytest
import torch
from support import DTYPES, assert_equal
from twins import random_gradient, row_sparse

import sparse_linear as sl


class Ftrl:
    """Algorithm 1 of McMahan et al. 2013, on every coordinate."""

    def __init__(self, w, lr=0.1, beta=1.0, l1=0.0, l2=0.0):
        self.w, self.z, self.n = w, np.zeros_like(w), np.zeros_like(w)
        self.lr, self.beta, self.l1, self.l2 = lr, beta, l1, l2

    def step(self, g):
        sigma = (np.sqrt(self.n + g**2) - np.sqrt(self.n)) / self.lr
        self.z, self.n = self.z + g - sigma * self.w, self.n + g**2
        moving = np.abs(self.z) > self.l1
        z, n, self.w = self.z[moving], self.n[moving], np.zeros_like(self.w)
        self.w[moving] = -(z - np.sign(z) * self.l1) / (
            (self.beta + np.sqrt(n)) / self.lr + self.l2
        )


class RowwiseAdagrad:
    def __init__(self, w, lr=0.01, lr_decay=0, weight_decay=0, maximize=False, **options):
        self.w, self.lr, self.lr_decay, self.decay, self.steps = w, lr, lr_decay, weight_decay, 0
        self.sums = np.full(w.shape[:1], options.get("initial_accumulator_value", 0.0))
        self.sign = -1 if maximize else 1

    def step(self, g):
        g = self.sign * g + self.decay * self.w
        self.sums = self.sums + (g**2).mean(tuple(range(1, g.ndim)))
        rate = self.lr / (1 + self.steps * self.lr_decay) / (np.sqrt(self.sums) + 1e-10)
        self.w, self.steps = self.w - (rate * g.T).T, self.steps + 1


def rowwise(parameters, **options):
    return sl.optim.Adagrad(parameters, rowwise=True, **options)


CASES = [
    (sl.optim.FTRL, Ftrl, {}),
    (sl.optim.FTRL, Ftrl, {"lr": 0.5, "beta": 0.0, "l1": 0.8, "l2": 0.3}),
    (rowwise, RowwiseAdagrad, {}),
    (rowwise, RowwiseAdagrad, {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.3}),
    (rowwise, RowwiseAdagrad, {"lr": 0.1, "weight_decay": 0.2, "maximize": True}),
]
cases = pytest.mark.parametrize(("kind", "oracle", "options"), CASES, ids=range(len(CASES)))


def as_numpy(tensor):
    return tensor.detach().to_dense().cpu().double().numpy().copy()


def trained(kind, oracle, options, weight, forms="sssdsd"):
    ours, theirs = kind([weight], **options), oracle(as_numpy(weight), **options)
    for form in forms:
        weight.grad = random_gradient(weight) if form == "s" else torch.randn_like(weight)
        ours.step()
        theirs.step(as_numpy(weight.grad))
    return ours, theirs


@pytest.mark.parametrize("shape", [(200, 1), (150, 3), (40, 7), (23, 16), (9, 301)], ids=str)
@cases
def test_each_follows_its_definition(kernel_device, kind, oracle, options, shape):
    weight = torch.randn(shape, dtype=torch.float64).to(kernel_device)
    for forms in ("sss", "dsds"):
        _, theirs = trained(kind, oracle, options, weight, forms)
        np.testing.assert_allclose(as_numpy(weight), theirs.w, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(9, 24),
        lambda: torch.randn(7),
        lambda: torch.randn(5, 2, 3),
        lambda: torch.randn(4, 6).T,
    ],
)
@cases
def test_other_types_and_shapes(device, kind, oracle, options, make, dtype):
    weight = make().to(device, dtype)
    ours, theirs = trained(kind, oracle, options, weight, "dsd")
    np.testing.assert_allclose(as_numpy(weight), theirs.w, atol=30 * torch.finfo(dtype).eps)
    if kind is rowwise:
        assert ours.state[weight]["sum"].shape == weight.shape[:1]


@cases
def test_a_scalar_parameter(kind, oracle, options):
    weight = torch.tensor(0.5, dtype=torch.float64)
    ours, theirs = kind([weight], **options), oracle(np.array([0.5]), **options)
    for slope in (2.0, -0.3):
        weight.grad = weight.new_tensor(slope)
        ours.step()
        theirs.step(np.array([slope]))
    assert weight.item() == pytest.approx(theirs.w[0])


def test_l1_leaves_exact_zeros_and_a_nan_shows(kernel_device):
    weight = torch.ones(4, 8, device=kernel_device)
    weight.grad = row_sparse(
        [0, 1, 2], weight[:3] * weight.new_tensor([[0.01], [-9], [torch.nan]]), 4
    )
    sl.optim.FTRL([weight], l1=1.0).step()
    assert (weight != 0).all(1).tolist() == [False, True, True, False]
    assert weight.isnan().all(1).tolist() == [False, False, True, False]


def test_new_options_reach_untouched_rows():
    weight = torch.randn(30, 2, dtype=torch.float64)
    ours, theirs = trained(sl.optim.FTRL, Ftrl, {}, weight, "dss")
    ours.param_groups[0].update(lr=0.3, l1=1.0)
    theirs.lr, theirs.l1, weight.grad = 0.3, 1.0, random_gradient(weight, 0.1)
    ours.step()
    theirs.step(as_numpy(weight.grad))
    np.testing.assert_allclose(as_numpy(weight), theirs.w, rtol=1e-9)


@pytest.mark.parametrize("width", [1, 3, 7, 40])
@cases
def test_same_bits_at_every_thread_count(instruction_set, kind, oracle, options, width):
    runs = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        runs.append(torch.randn(6000, width))
        trained(kind, oracle, options, runs[-1], "ssdd")
        assert_equal(runs[-1], runs[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@cases
def test_resuming_gives_the_uninterrupted_run(kind, oracle, options, dtype):
    weight = torch.randn(20, 6).to(dtype)
    ours, _ = trained(kind, oracle, options, weight)
    torch.save(ours.state_dict(), file := io.BytesIO())
    resumed = type(ours)([twin := copy.deepcopy(weight)])
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    weight.grad = twin.grad = random_gradient(weight)
    ours.step(), resumed.step()
    assert_equal(twin, weight)


def test_a_checkpoint_decides_whether_adagrad_is_rowwise():
    weight = torch.ones(3, 2)
    weight.grad = torch.ones(3, 2)
    (theirs := torch.optim.Adagrad([weight])).step()
    (ours := rowwise([weight])).load_state_dict(theirs.state_dict())
    ours.step()
    assert ours.state[weight]["sum"].tolist() == [[2, 2]] * 3
    ours.param_groups[0]["rowwise"] = True
    with pytest.raises(ValueError, match="keep `rowwise` as it was"):
        ours.step()


@pytest.mark.parametrize(
    "options",
    [{"lr": 0}, {"lr": 1e-39}, {"lr": -1}, {"beta": -1}, {"l1": -1}, {"l2": float("nan")}],
    ids=str,
)
def test_ftrl_refuses_bad_options(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}.* must be"):
        sl.optim.FTRL([torch.ones(1)], **options)


def test_complex_parameters_are_refused():
    weight = torch.ones(2, 2, dtype=torch.complex64)
    weight.grad = weight.clone()
    for kind in (sl.optim.FTRL, rowwise):
        with pytest.raises(TypeError, match="must be real floats"):
            kind([weight]).step()
