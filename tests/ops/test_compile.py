"""torch.compile, torch.func and forward-mode AD."""

import copy

import pytest
import torch
from support import COMPILER_WARNINGS, batch_of, densified, operands
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import sparse_linear as sl
from sparse_linear._tracing import compiled as operators

pytestmark = COMPILER_WARNINGS


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def model_of(features=30, width=8, **options):
    return nn.Sequential(sl.SparseLinear(features, width, **options), nn.Tanh())


def results(model, x, *leaves):
    out = model(x)
    return out, *torch.autograd.grad(out.square().sum(), [*model.parameters(), *leaves])


@pytest.mark.slow
def test_one_full_inductor_graph_serves_every_size_on_the_native_kernels(real_device):
    model = model_of(device=real_device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for number, lengths in enumerate([[3, 0, 4], [1, 1], [5] * 40, [2] * 8]):
        x = batch_of(lengths, 30, dtype=torch.float64).to(real_device)
        x.values.requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_close(results(compiled, x, x.values), results(model, x, x.values))
    with torch.autograd.profiler.profile() as profile:
        results(compiled, x, x.values)
    ran = {event.name for event in profile.function_events}
    assert {
        f"sparse_linear::{op}" for op in ("forward", "weight_gradient", "values_gradient")
    } <= ran


def test_a_compiled_layer_follows_a_parameter_that_is_replaced():
    model, x = model_of(), batch_of([3, 0, 4], 30)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    compiled(x)
    for name, replacement in [("weight", nn.Parameter(torch.randn(30, 8))), ("bias", None)]:
        setattr(model[0], name, replacement)
        assert_close(results(compiled, x), results(model, x))


@pytest.mark.parametrize("bias_shape", [None, (4,), (3, 1)], ids=str)
def test_addmm_with_leading_dimensions_and_a_weight_used_twice(real_device, bias_shape):
    def function(bias, x, weight):
        doubled = x.with_values(x.values * 2)
        return sl.addmm(bias, x, weight, alpha=2, beta=0.5) * sl.addmm(None, doubled, weight)

    x = sl.as_batch(torch.randn(2, 3, 5, device=real_device))
    weight = torch.randn(5, 4, device=real_device, requires_grad=True)
    bias = bias_shape and torch.randn(bias_shape, device=real_device, requires_grad=True)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    leaves = [leaf for leaf in (weight, bias) if leaf is not None]
    outs = [f(bias, x, weight) for f in (compiled, function)]
    assert_close(*([out, *torch.autograd.grad(out.sum(), leaves)] for out in outs))


@pytest.mark.parametrize("name", ["forward", "weight_gradient", "values_gradient", "bias_gradient"])
def test_opcheck(real_device, name):
    x, weight, bias, upstream = operands(batch_of([3, 0, 4], 6), 5, real_device)
    leaves = [tensor.clone().requires_grad_() for tensor in (x.values, weight, bias)]
    of_columns = weight[:, 0].clone().requires_grad_()
    arguments = {
        "forward": (x.offsets, x.indices, *leaves, 2.0, 3.0),
        "weight_gradient": (x.offsets, x.indices, x.values, 6, upstream, 2.0),
        "values_gradient": (x.offsets, x.indices, upstream, leaves[1], 2.0, of_columns),
        "bias_gradient": (upstream, 3.0),
    }[name]
    assert set(torch.library.opcheck(getattr(operators, name), arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "convert",
    [
        sl.SparseBatch.to_scipy,
        sl.SparseBatch.to_torch,
        lambda x: x.to_dense().to_sparse(),
        lambda x: sl.as_batch(x.to_torch()),
    ],
    ids=["scipy", "csr", "coo", "batch of csr"],
)
def test_other_inputs_break_the_graph_and_work(real_device, convert):
    model = model_of(device=real_device)
    compiled = torch.compile(model, backend="aot_eager")
    for lengths in ([3, 0, 4], [2, 2]):
        x = convert(batch_of(lengths, 30).to(real_device))
        assert_close(results(compiled, x), results(model, x))


@pytest.mark.slow
def test_sparse_gradients_and_deferred_rows_under_inductor(real_device, defer_small_weights):
    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()

    model = model_of(20_000, 16, sparse_grad=True, device=real_device)
    twin = copy.deepcopy(model)
    optimizers = [sl.optim.AdamW(m.parameters(), 0.1, updates="deferred") for m in (model, twin)]
    compiled_step = torch.compile(step, backend="aot_eager")
    batches = [batch_of([5, 5], 20_000).to(real_device) for _ in range(3)]
    for x in batches:
        compiled_step(model, optimizers[0], x)
        step(twin, optimizers[1], x)
    assert optimizers[0].pending_steps(model[0].weight) == 3
    infer = torch.no_grad()(torch.compile(model, fullgraph=True))
    for pending in (0, 3):  # PyTorch inspects a graph's first run, which is a use of the weight
        assert_close(infer(batches[0]), twin(batches[0]))
        if not pending:
            optimizers[0].flush(), optimizers[1].flush()
        assert optimizers[0].pending_steps(model[0].weight) >= pending
        for x in batches:
            compiled_step(model, optimizers[0], x)
            step(twin, optimizers[1], x)
    with torch.no_grad():
        dense = batches[1].to_dense()
        assert_close(torch.compile(model, backend="aot_eager")(dense), twin(dense))


X = batch_of([3, 0, 4], 6, dtype=torch.float64)


def sparse_function(x):
    def sparse(values, weight):
        return sl.addmm(weight[0], x.with_values(values), weight, sparse_grad=True).sin().sum()

    return sparse


def dense(values, weight):
    return (densified(X.with_values(values)) @ weight + weight[0]).sin().sum()


def dual(function, *primals):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(
            function(*(forward_ad.make_dual(p, p.cos()) for p in primals))
        ).tangent


TRANSFORMS = {
    "grad": lambda f, v, w: func.grad(f, (0, 1))(v[0], w[0]),
    "per-sample gradients": lambda f, v, w: func.vmap(func.grad(f, 1), (0, None))(v, w[0]),
    "gradients of an ensemble": lambda f, v, w: func.vmap(func.grad(f, (0, 1)), (None, 0))(v[0], w),
    "jvp": lambda f, v, w: func.jvp(f, (v[0] * 1, w[0] * 1), (v[1] * 1, w[1] * 1)),
    "hessian": lambda f, v, w: func.hessian(f, 1)(v[0], w[0]),
    "forward AD": lambda f, v, w: dual(f, v[0], w[0]),
    "compiled jvp": lambda f, v, w: torch.compile(TRANSFORMS["jvp"], backend="aot_eager")(f, v, w),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_equal_those_of_the_dense_product(real_device, name):
    values, weights = torch.randn(3, X.nnz).double(), torch.randn(3, 6, 2).double()
    want = TRANSFORMS[name.removeprefix("compiled ")](dense, values, weights)
    x, values, weights = (each.to(real_device) for each in (X, values, weights))
    assert_close(TRANSFORMS[name](sparse_function(x), values, weights), want, check_device=False)


def test_an_ensemble_of_layers(real_device):
    layers = [sl.SparseLinear(6, 6, device=real_device, dtype=torch.float64) for _ in range(3)]
    state, batch = func.stack_module_state(layers), X.to(real_device)
    for x in (batch, X.to_scipy()):
        got = func.vmap(lambda state, x=x: func.functional_call(layers[0], state, (x,)))(state)
        assert_close(got, torch.stack([layer(batch.to_dense()) for layer in layers]))
