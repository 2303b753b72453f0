"""PyTorch's utilities that take a dimension of the weight."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import sparse_linear as sl

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated:FutureWarning")
each_weight_norm = pytest.mark.parametrize(
    "weight_norm", [nn.utils.weight_norm, parametrizations.weight_norm], ids=["hook", "parametrize"]
)
each_shape = pytest.mark.parametrize("shape", [(6, 3), (4, 4), (6, 1), (1, 3)], ids=str)


def assert_refused_without_a_trace(layer, apply):
    x = torch.eye(layer.in_features).to_sparse()
    parameters, state, want = list(layer.parameters()), copy.deepcopy(layer.state_dict()), layer(x)
    with pytest.raises(ValueError, match=r"Pass dim=1 .* dim=-2"):
        apply(layer)
    assert type(layer) is sl.SparseLinear
    assert [*map(id, layer.parameters())] == [*map(id, parameters)]
    assert_close(layer.state_dict(), state)
    for parameter in parameters:  # as an optimizer that already holds them would
        parameter.data *= 2
    assert_close(layer(x), 2 * want)


@each_weight_norm
@each_shape
def test_the_default_dim_is_refused(weight_norm, shape):
    assert_refused_without_a_trace(layer := sl.SparseLinear(*shape), weight_norm)
    weight_norm(weight_norm(layer, dim=1), "bias")  # a vector has only one way round


@pytest.mark.parametrize("earlier", [0, 1, 2])
@pytest.mark.parametrize("method", [partial(prune.ln_structured, n=2), prune.random_structured])
def test_pruning_along_dim_0_is_refused(method, earlier):
    layer = sl.SparseLinear(6, 4)
    for _ in range(earlier):
        method(layer, "weight", 1, dim=1)
    assert_refused_without_a_trace(layer, partial(method, name="weight", amount=1, dim=0))
    prune.remove(method(layer, "weight", 1, dim=1), "weight")
    assert int((layer.weight == 0).all(0).sum()) == earlier + 1


@each_weight_norm
@each_shape
@pytest.mark.parametrize(("ours", "theirs"), [(1, 0), (-2, 1), (None, None)])
def test_other_dims_train_as_linear_does(weight_norm, shape, ours, theirs):
    linear, x = nn.Linear(*shape), torch.randn(5, shape[0])
    layer = weight_norm(sl.SparseLinear.from_linear(linear), dim=ours)
    for module, batch in ((layer, x.to_sparse()), (weight_norm(linear, dim=theirs), x)):
        module(batch).square().mean().backward()
        torch.optim.SGD(module.parameters(), lr=0.1).step()
    assert_close(layer(x.to_sparse()), linear(x))


@pytest.mark.parametrize("spectral_norm", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_needs_no_dim(spectral_norm):
    linear = nn.Linear(6, 3)
    layer = spectral_norm(sl.SparseLinear.from_linear(linear), n_power_iterations=200)
    weight = linear.weight.T / torch.linalg.matrix_norm(linear.weight, 2)
    assert_close(layer(torch.eye(6).to_sparse()), weight + linear.bias)


@pytest.mark.parametrize(("ours", "theirs"), [(1, 0), (-2, 1)])
def test_structured_pruning_takes_the_other_dim(ours, theirs):
    linear = nn.Linear(6, 4)
    layer = prune.ln_structured(sl.SparseLinear.from_linear(linear), "weight", 2, n=2, dim=ours)
    prune.ln_structured(linear, "weight", 2, n=2, dim=theirs)
    assert_close(layer(torch.eye(6).to_sparse()), linear(torch.eye(6)))
