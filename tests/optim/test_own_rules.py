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
    """Algorithm 1 of McMahan et al. 2013, on every coordinate, from the z that gives `w`."""

    def __init__(self, w, lr=0.1, beta=1.0, l1=0.0, l2=0.0):
        self.w, self.n = np.where(np.abs(w) <= lr * l1 / max(beta, 1), 0, w), np.zeros_like(w)
        self.z = -self.w * (beta / lr + l2) - np.sign(self.w) * l1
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
    starts = [0.01, 0.01, 0.01, 0.11, 0.01, 0.11]
    weight = torch.tensor(starts, device=kernel_device)[:, None].repeat(1, 8)
    slopes = weight.new_tensor([[0.9], [-9], [torch.nan], [0.9]]).repeat(1, 8)
    optimizer = sl.optim.FTRL([weight], l1=1.0)
    weight.grad = row_sparse(range(4), slopes, 6)
    optimizer.step()
    assert (weight != 0).all(1).tolist() == [False, True, True, True, False, True]
    assert weight.isnan().all(1).tolist() == [False, False, True, False, False, False]
    for _ in range(2):
        weight.grad = row_sparse([3], slopes[3:], 6)
        optimizer.step()
    assert not weight[3].any()


@pytest.mark.parametrize("form", [torch.Tensor.to_dense, lambda x: x], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    "change",
    [{"lr": 0.01}, {"lr": 0}, {"lr": 9}, {"beta": 0}, {"l1": 0}, {"l1": 9}, {"l2": 9}],
    ids=str,
)
def test_ftrl_leaves_the_weights_where_they_are_when_an_option_changes(device, change, form):
    weight = torch.zeros(30, 9, device=device)
    ours, _ = trained(sl.optim.FTRL, Ftrl, {"l1": 0.5}, weight, "dss")
    ours.param_groups[0].update(change)
    before, weight.grad = weight.clone(), form(row_sparse([4], weight.new_full((1, 9), 1e-7), 30))
    ours.step()
    assert before.any()
    assert_equal(weight[5:], before[5:])
    torch.testing.assert_close(weight, before)


@pytest.mark.parametrize("options", [{}, {"l1": 1.0, "l2": 1.0}, {"beta": 0.0, "l1": 1.0}], ids=str)
@pytest.mark.parametrize("is_loaded_late", [False, True])
def test_ftrl_starts_from_the_weights_as_they_are(device, options, is_loaded_late):
    weight, loaded = torch.zeros(30, 9, device=device), torch.randn(30, 9, device=device)
    optimizer = sl.optim.FTRL([weight], lr=1e-5, **options)
    weight.grad = random_gradient(weight)
    if is_loaded_late:
        optimizer.step()
    weight.copy_(loaded)
    optimizer.step()
    torch.testing.assert_close(weight, loaded, rtol=0, atol=1.1e-5)
    assert not torch.equal(weight, loaded)


def test_ftrl_learns_under_a_schedule_that_ends_at_zero():
    x = sl.multi_hot(torch.randint(50, (400, 3)), 2000)
    labels = (x @ torch.randn(2000, 1) > 0).float()
    layer = sl.SparseLinear(2000, 1, sparse_grad=True)
    optimizer = sl.optim.FTRL(layer.parameters(), lr=1.0, l1=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    for _ in range(31):
        optimizer.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            layer(x), labels, reduction="sum"
        )
        loss.backward()
        optimizer.step(), scheduler.step()
    assert ((layer(x) > 0) == labels).float().mean() > 0.95
    assert not layer.weight[50:].any()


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
    [{"lr": -1}, {"beta": -1}, {"l1": -1}, {"l2": float("nan")}],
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
