"""PyTorch's utilities that take a dimension of the weight."""

import copy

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


@each_weight_norm
@each_shape
def test_the_default_dim_warns_once_at_the_users_line(weight_norm, shape):
    with pytest.warns(UserWarning, match="Pass dim=1") as caught:
        layer = weight_norm(sl.SparseLinear(*shape))
    assert [w.filename for w in caught if w.category is UserWarning] == [__file__]
    layer(sl.one_hot([0], shape[0])).sum().backward()  # a further warning would be an error
    layer.register_load_state_dict_pre_hook(lambda *_: None)
    layer.load_state_dict(copy.deepcopy(layer.state_dict()))


@each_weight_norm
@each_shape
@pytest.mark.parametrize(("ours", "theirs"), [(1, 0), (None, None)])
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


@pytest.mark.parametrize("dim", [0, 1])
def test_structured_pruning_takes_the_other_dim(dim):
    linear = nn.Linear(6, 4)
    layer = prune.ln_structured(sl.SparseLinear.from_linear(linear), "weight", 2, n=2, dim=1 - dim)
    prune.ln_structured(linear, "weight", 2, n=2, dim=dim)
    assert_close(layer(torch.eye(6).to_sparse()), linear(torch.eye(6)))
