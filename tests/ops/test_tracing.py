"""Each tracer gives a graph that is right for other inputs, or an error that names the way out."""

import pytest
import torch
from support import TORCHSCRIPT, batch_of, densified
from torch._subclasses import FakeTensorMode
from torch.autograd.functional import hessian, jacobian
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import sparse_linear as sl

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)

TRACERS = {
    "jit.trace": lambda f, *x: torch.jit.trace(f, x),
    "make_fx": lambda f, *x: make_fx(f)(*x),
    "make_fx before dispatch": lambda f, *x: make_fx(f, pre_dispatch=True)(*x),
    "make_fx on fakes": lambda f, *x: make_fx(f, None, "fake", _allow_non_fake_inputs=True)(*x),
}
JIT_TRACE = pytest.param("jit.trace", marks=TORCHSCRIPT)
MAKE_FX = list(TRACERS)[1:]
X, OTHER = batch_of([2, 1, 3], 6), batch_of([0, 4, 2], 6)
WEIGHT = torch.arange(18.0).view(6, 3).sin()


def product(x, weight=WEIGHT):
    return sl.addmm(weight[0], x, weight, sparse_grad=True)


def gradient(weight):
    weight = weight.detach().requires_grad_()
    return torch.autograd.grad(product(X, weight).sin().sum(), weight)[0].to_dense()


def step(weight):
    weight.grad = weight.to_sparse(1)
    sl.optim.SGD([weight], 0.1).step()
    return weight


def clip(weight):
    weight.grad = weight.to_sparse(1)
    return sl.optim.clip_grad_norm_([weight], 1.0)


def parts(x):
    return x.offsets, x.indices, x.values


def product_of_parts(*arrays):
    return product(sl.SparseBatch(*arrays, (3, 6)))


@pytest.mark.parametrize("leaks", [0, 1], ids=["bias", "weight"])
def test_a_tensor_that_outlives_its_transform_stands_for_the_one_inside(leaks):
    leaves = [WEIGHT[0].clone().requires_grad_(), WEIGHT.clone().requires_grad_()]
    given = list(leaves)

    def keep(wrapper):
        given[leaks] = wrapper
        return wrapper.sum()

    torch.func.grad(keep)(leaves[leaks])
    got = sl.addmm(given[0], X, given[1])
    want = torch.addmm(leaves[0], densified(X).float(), leaves[1])
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(out.sin().sum(), leaves) for out in (got, want)))


@pytest.mark.parametrize("device", ["reference"], indirect=True)
def test_plain_pytorch_gives_the_gradient_to_a_table_inside_a_dead_wrapper(device):
    leaf, kept = WEIGHT.clone().requires_grad_(), []
    torch.func.grad(lambda wrapper: kept.append(wrapper) or wrapper.sum())(leaf)
    table = sl.Embedding(6, 3)
    torch.func.functional_call(table, {"weight": kept[0]}, torch.arange(6)).sum().backward()
    assert_close(leaf.grad, torch.ones(6, 3))


@pytest.mark.parametrize("tracer", [JIT_TRACE, *MAKE_FX])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda weight: product(X, weight), (6, 3)),
        (lambda values: product(X.with_values(values)), (6,)),
        (lambda x: product(x), (3, 6)),
    ],
    ids=["weight", "values", "dense input"],
)
def test_dense_arguments_may_change(tracer, function, shape):
    graph, other = TRACERS[tracer](function, torch.randn(shape)), torch.randn(shape)
    assert_close(graph(other), function(other))


@pytest.mark.parametrize("tracer", MAKE_FX)
def test_make_fx_takes_a_batch_or_its_parts(tracer):
    layer = sl.SparseLinear(6, 3)
    with torch.no_grad():
        assert_close(TRACERS[tracer](lambda x: layer(x), X)(OTHER), layer(OTHER))
    assert_close(TRACERS[tracer](lambda x: layer(x), X)(OTHER), layer(OTHER))
    graph = TRACERS[tracer](lambda a, b, c: product_of_parts(a, b, c), *parts(X))
    assert_close(graph(*parts(OTHER)), product(OTHER))


def test_make_fx_records_the_backward_pass():
    other = torch.randn(6, 3)
    assert_close(make_fx(gradient)(WEIGHT)(other), gradient(other))


REFUSED = {
    "coo": (lambda x: product(x), X.to_dense().to_sparse()),
    "as_batch": (lambda x: product(sl.as_batch(x)), X.to_dense()),
    "one_hot": (lambda ids: product(sl.one_hot(ids, 6)), torch.tensor([0, 5])),
    "multi_hot": (lambda ids: product(sl.multi_hot(ids, 6)), torch.tensor([[0, 5]])),
    "rows": (lambda rows: product(X[rows]), torch.tensor([0, 2])),
    "step": (step, WEIGHT),
    "clip": (clip, WEIGHT),
}


@pytest.mark.parametrize("tracer", [JIT_TRACE, "make_fx"])
@pytest.mark.parametrize("name", REFUSED)
def test_work_that_a_graph_would_miss_is_refused(tracer, name):
    function, example = REFUSED[name]
    with pytest.raises(RuntimeError, match=r"cannot be traced.*outside the traced function"):
        TRACERS[tracer](function, example.clone())


@pytest.mark.parametrize(
    "attempt",
    [
        pytest.param(lambda layer: torch.jit.trace(layer, X.to_torch()), marks=TORCHSCRIPT),
        pytest.param(lambda layer: torch.jit.trace(product_of_parts, parts(X)), marks=TORCHSCRIPT),
        pytest.param(lambda layer: torch.jit.script(torch.nn.Sequential(layer)), marks=TORCHSCRIPT),
        lambda layer: make_fx(lambda x: layer(x[1:]))(X),
    ],
)
def test_the_way_out_is_named(attempt):
    with pytest.raises(RuntimeError, match=r"sl\.export\.to_program"):
        attempt(sl.SparseLinear(6, 3))


@TORCHSCRIPT
@pytest.mark.parametrize("example", [X, (X,)])
def test_jit_trace_refuses_a_batch(example):
    with pytest.raises(RuntimeError, match="SparseBatch"):
        torch.jit.trace(sl.SparseLinear(6, 3), example)


def test_symbolic_trace_follows_the_weight_when_the_batch_is_a_constant():
    class OfFixedFeatures(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = sl.SparseLinear(3, 2)
            self.register_buffer("features", torch.eye(3).to_sparse())

        def forward(self, scale):
            return scale * self.layer(self.features)

    model = OfFixedFeatures()
    graph = torch.fx.symbolic_trace(model)
    torch.nn.init.ones_(model.layer.weight)
    assert_close(graph(2), 2 * (torch.ones(3, 2) + model.layer.bias))


def test_symbolic_trace_records_one_call():
    model = torch.nn.Sequential(sl.SparseLinear(6, 3, sparse_grad=True), torch.nn.Tanh())
    assert_close(torch.fx.symbolic_trace(model)(X.to_scipy()), model(X))


def test_fake_tensors_give_the_shape():
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert product(X).shape == (3, 3)


def test_a_mode_that_only_counts_keeps_the_sparse_gradient():
    layer = sl.SparseLinear(6, 3, sparse_grad=True)
    with FlopCounterMode(display=False), torch.device("cpu"):
        layer(X).sum().backward()
    assert layer.weight.grad.is_sparse


@pytest.mark.parametrize("sparse_grad", [False, True])
def test_vectorized_jacobians_and_hessians(sparse_grad):
    def ours(values, weight, bias):
        return sl.addmm(bias, X.with_values(values), weight, sparse_grad=sparse_grad).sin()

    def dense(values, weight, bias):
        return torch.addmm(bias, densified(X.with_values(values)).float(), weight).sin()

    point = (X.values, WEIGHT, WEIGHT[0])
    for options in ({}, {"create_graph": True}, {"strategy": "forward-mode"}):
        assert_close(jacobian(ours, point, vectorize=True, **options), jacobian(dense, point))
    if not sparse_grad:  # PyTorch's hessian cannot stack sparse gradients
        got = hessian(lambda *p: ours(*p).sum(), point, vectorize=True)
        assert_close(got, hessian(lambda *p: dense(*p).sum(), point))
