"""Autograd: first and second order for every kind of input, and the ways training uses it."""

import pytest
import torch
from support import assert_equal, batch_of, densified, integers, operands
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import sparse_linear as sl
from sparse_linear._core import kernels

OFFSETS, SORTED, UNSORTED = [0, 2, 2, 5], [0, 3, 1, 2, 3], [3, 0, 2, 1, 2]
ROWS = [0, 0, 2, 2, 2]


def coo(coordinates, values, shape):
    indices = torch.tensor(coordinates, device=values.device)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def compressed(build, indices, values, shape):
    offsets, indices = (torch.tensor(part, device=values.device) for part in (OFFSETS, indices))
    return build(offsets, indices, values, shape)


INPUTS = {
    "batch": lambda values: compressed(sl.SparseBatch, UNSORTED, values, (3, 4)),
    "3-d batch": lambda values: compressed(sl.SparseBatch, UNSORTED, values, (3, 1, 4)),
    "coo": lambda values: coo([ROWS, SORTED], values, (3, 4)).coalesce(),
    "uncoalesced coo": lambda values: coo([ROWS[::-1], UNSORTED], values, (3, 4)),
    "repeated coo": lambda values: coo([ROWS, UNSORTED], values, (3, 4)),
    "1-d coo": lambda values: coo([UNSORTED], values, (4,)),
    "csr": lambda values: compressed(torch.sparse_csr_tensor, SORTED, values, (3, 4)),
    "dense": lambda values: values[1:],
    "scipy": lambda _: compressed(sl.SparseBatch, UNSORTED, torch.arange(5), (3, 4)).to_scipy(),
}


def leaves(device, *shapes):
    return [torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes]


class Densify(torch.autograd.Function):
    """Lets gradcheck read a sparse gradient."""

    @staticmethod
    def forward(ctx, weight):
        return weight.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to_dense()


@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("kind", INPUTS)
def test_first_and_second_order(device, kind, sparse_grad):
    def function(values, weight, bias):
        x, weight = INPUTS[kind](values), Densify.apply(weight)
        return sl.addmm(bias, x, weight, alpha=1.5, beta=-0.5, sparse_grad=sparse_grad)

    arguments = leaves(device, 5, (4, 2), 2)
    assert gradcheck(function, arguments)
    assert gradgradcheck(function, arguments)


@pytest.mark.parametrize("shape", [(), (1,), (1, 2), (3, 1), (3, 2)], ids=str)
def test_broadcast_bias(device, shape):
    def function(values, weight, bias):
        return sl.addmm(bias, INPUTS["batch"](values), weight, beta=3)

    arguments = leaves(device, 5, (4, 2), shape)
    assert gradcheck(function, arguments)
    assert gradgradcheck(function, arguments)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_leaf_gets_a_sparse_gradient(device, layout):
    dense = integers(3, 4, device=device)
    weight, upstream = integers(4, 2, device=device), integers(3, 2, device=device)
    x = dense.to_sparse(layout=layout).requires_grad_()
    (gradient,) = torch.autograd.grad(sl.addmm(None, x, weight), x, upstream)
    assert gradient.layout == layout
    assert_equal(gradient, (upstream @ weight.T) * (dense != 0))


@pytest.mark.parametrize("kind", ["batch", "coo", "csr"])
def test_the_gradient_of_the_values_is_never_dense(kind):
    rows = features = 1_000_000  # four terabytes if it were
    offsets = torch.arange(rows + 1).clamp(max=2)
    indices, values = torch.tensor([5, features - 1]), torch.ones(2, requires_grad=True)
    if kind == "batch":
        x = sl.SparseBatch(offsets, indices, values, (rows, features))
    else:
        x = torch.sparse_csr_tensor(offsets, indices, values.detach(), (rows, features))
        x = values = (x if kind == "csr" else x.to_sparse_coo()).requires_grad_()
    weight = torch.arange(features, dtype=torch.float32)[:, None]
    (gradient,) = torch.autograd.grad(sl.addmm(None, x, weight).sum(), values)
    assert_equal(gradient if kind == "batch" else gradient.values(), indices)


def test_values_of_another_type_get_their_gradient(device):
    x, weight, _, upstream = operands(batch_of([2, 3], 4), 2, device)
    values = x.values.double().requires_grad_()
    sl.addmm(None, x.with_values(values), weight).backward(upstream)
    assert values.grad.dtype == torch.float64
    assert_equal(values.grad, (upstream @ weight.T)[[0, 0, 1, 1, 1], x.indices])


@pytest.mark.parametrize("wanted", ["values", "weight", "bias"])
def test_only_the_gradient_asked_for_is_computed(monkeypatch, wanted):
    for name in {"values", "weight", "bias"} - {wanted}:
        monkeypatch.setattr(kernels.kernels_for(torch.ones(1)), f"{name}_gradient", None)
    x, weight, bias, upstream = operands(batch_of([2, 3], 4), 2, "cpu")
    leaf = {"values": x.values, "weight": weight, "bias": bias}[wanted].requires_grad_()
    sl.addmm(bias, x, weight).backward(upstream)
    assert leaf.grad.shape == leaf.shape


def test_no_graph_is_built_when_nothing_needs_one():
    layer, x = sl.SparseLinear(4, 2), batch_of([2, 3], 4)
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert not layer(x).requires_grad
    assert layer.requires_grad_(False)(x).grad_fn is None


@pytest.mark.parametrize("features", [6, 9000])
@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_accumulation_and_a_layer_used_twice(device, set_to_none, sparse_grad, features):
    layer = sl.SparseLinear(features, 64, device=device, sparse_grad=sparse_grad)
    for _ in range(2):
        layer.zero_grad(set_to_none)
        a, b, c = (batch_of([features // 6] * rows, features).to(device) for rows in (2, 2, 5))
        (layer(a) + layer(b)).sum().backward()
        layer(c).sum().backward()
        column_sums = sum(densified(x).sum(0) for x in (a, b, c))
        assert layer.weight.grad.is_sparse == sparse_grad
        assert_equal(layer.weight.grad, column_sums[:, None].expand(-1, 64))
        assert_equal(layer.bias.grad, torch.full((64,), 9))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(device, use_reentrant):
    x, weight, bias, upstream = operands(batch_of([2, 3], 4), 2, device)
    arguments = [t.requires_grad_() for t in (x.values, weight, bias)]

    def function(values, weight, bias):
        return sl.addmm(bias, x.with_values(values), weight).square()

    checkpoint(function, *arguments, use_reentrant=use_reentrant).backward(upstream)
    want = torch.autograd.grad(function(*arguments), arguments, upstream)
    for leaf, gradient in zip(arguments, want, strict=True):
        assert_equal(leaf.grad, gradient)


def test_a_change_between_forward_and_backward_is_caught():
    x, layer = batch_of([2, 3], 4), sl.SparseLinear(4, 2)
    out = layer(x)
    x.values.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_output_may_be_changed_in_place(device):
    x, weight, _, _ = operands(batch_of([2, 3], 4), 2, device)
    sl.addmm(None, x, weight.requires_grad_()).mul_(2).sum().backward()
    assert_equal(weight.grad, 2 * densified(x).sum(0)[:, None].expand(-1, 2))


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_torch_optimizers_take_the_sparse_gradient(device, name):
    layer = sl.SparseLinear(9000, 16, bias=False, device=device, sparse_grad=True)
    table = torch.nn.EmbeddingBag.from_pretrained(
        layer.weight.detach().clone(), False, mode="sum", sparse=True, include_last_offset=True
    )
    optimizers = [getattr(torch.optim, name)(m.parameters(), lr=0.1) for m in (layer, table)]
    for _ in range(3):
        x, _, _, upstream = operands(batch_of([2000] * 4, 9000), 16, device)
        layer(x).backward(upstream)
        table(x.indices, x.offsets, x.values).backward(upstream)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(layer.weight, table.weight)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("uses", [1, 2, 3])
@pytest.mark.parametrize("earlier", ["nothing", "zeros", "dense"])
def test_sparse_gradients_in_16_bits_add_up(device, dtype, uses, earlier):
    layer = sl.SparseLinear(9, 4, device=device, dtype=dtype, sparse_grad=True)
    want = torch.zeros(9, 4)
    if earlier == "zeros":
        layer(torch.eye(9, device=device).to_sparse()).sum().backward()
        layer.zero_grad(set_to_none=False)
    elif earlier == "dense":
        layer.weight.grad = torch.zeros_like(layer.weight)
    for _ in range(3):
        inputs = torch.randint(4, (uses, 2, 9)) * (torch.rand(uses, 2, 9) < 0.3)
        sum(layer(x.to_sparse().to(device)).sum() for x in inputs).backward()
        want += inputs.sum((0, 1))[:, None]
    got = layer.weight.grad
    assert (type(got), got.dtype, got.is_sparse) == (torch.Tensor, dtype, earlier != "dense")
    assert torch.equal(got.to_dense().float().cpu(), want)


def test_a_float16_gradient_can_be_differentiated_and_saved(tmp_path):
    layer = sl.SparseLinear(3, 2, dtype=torch.float16, sparse_grad=True)
    x = torch.eye(3).to_sparse()
    loss = (layer(x) * layer(x)).sum()
    (gradient,) = torch.autograd.grad(loss, layer.weight, create_graph=True)
    torch.save(gradient, tmp_path / "gradient.pt")
    assert torch.equal(torch.load(tmp_path / "gradient.pt").to_dense(), 2 * layer(x))
    gradient.to_dense().sum().backward()
    assert torch.equal(layer.weight.grad.to_dense(), torch.full((3, 2), 2, dtype=torch.float16))
