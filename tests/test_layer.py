"""SparseLinear behaves as a module should, and trades checkpoints with nn.Linear."""

import copy
import pickle

import pytest
import scipy.stats
import torch
from support import ROOT, assert_equal, batch_of, densified
from torch import nn
from torch.nn.utils import parametrize, prune

import sparse_linear as sl
from sparse_linear import _backends


def assert_same_function(first, second):
    x = torch.randn(3, first.in_features)
    outputs = [m(sl.as_batch(x) if isinstance(m, sl.SparseLinear) else x) for m in (first, second)]
    torch.testing.assert_close(*outputs)


def through_safetensors(module):
    import safetensors.torch  # it does not load under wine

    return safetensors.torch.load(safetensors.torch.save(module.state_dict()))


def test_initial_distribution_is_that_of_linear():
    layer, linear = sl.SparseLinear(100, 900), nn.Linear(100, 900)
    assert layer.weight.shape == (100, 900)
    assert layer.weight.is_contiguous()
    for ours, theirs in zip(layer.parameters(), linear.parameters(), strict=True):
        assert 0.099 < ours.abs().max() <= 0.1
        assert (
            scipy.stats.ks_2samp(ours.detach().flatten(), theirs.detach().flatten()).pvalue > 0.01
        )


def test_repr():
    assert repr(sl.SparseLinear(3, 2)) == "SparseLinear(in_features=3, out_features=2, bias=True)"
    assert repr(sl.SparseLinear(3, 2, False, sparse_grad=True)).endswith("False, sparse_grad=True)")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(duplicate):
    layer = sl.SparseLinear(4, 4, sparse_grad=True)
    twin = duplicate(layer)
    assert twin.sparse_grad
    assert twin.weight.data_ptr() != layer.weight.data_ptr()
    assert_same_function(layer, twin)


def test_to(device):
    layer, x = sl.SparseLinear(4, 4), batch_of([2, 1], 4)
    want = layer(x).double()
    torch.testing.assert_close(
        layer.to(device, torch.float64)(x.to(device)).cpu(), want, atol=1e-6, rtol=0
    )


def test_meta_device():
    with torch.device("meta"):
        layer = sl.SparseLinear(4, 4)
    out = layer(batch_of([2, 1, 0], 4).to_scipy())
    out.sum().backward()
    assert (out.shape, out.is_meta, layer.weight.grad.shape) == ((3, 4), True, (4, 4))
    layer.to_empty(device="cpu").reset_parameters()
    assert layer.weight.abs().max() <= 0.5


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("shape", [(5, 3), (4, 4), (1, 1)], ids=str)
def test_safetensors_round_trip(shape, assign):
    saved, loaded = sl.SparseLinear(*shape), sl.SparseLinear(*shape)
    loaded.load_state_dict(through_safetensors(saved), assign=assign)
    assert_same_function(saved, loaded)


@pytest.mark.parametrize("assign", [False, True])
def test_a_safetensors_checkpoint_of_linear_is_transposed(assign):
    dense, sparse = nn.Sequential(nn.Linear(5, 3)), nn.Sequential(sl.SparseLinear(5, 3))
    state = through_safetensors(dense)
    sparse.load_state_dict(state, assign=assign)
    assert_same_function(dense[0], sparse[0])
    assert sparse[0].weight.is_contiguous()
    assert state["0.weight"].shape == (3, 5)


@pytest.mark.parametrize("strict", [False, True])
def test_a_square_checkpoint_of_linear_is_refused(strict):
    model = nn.Sequential(sl.SparseLinear(4, 4))
    before = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match=r"0\.weight is square.*from_linear"):
        model.load_state_dict(nn.Sequential(nn.Linear(4, 4)).state_dict(), strict=strict)
    assert_same_function(model[0], before[0])


def test_linear_refuses_a_square_checkpoint_of_ours():
    with pytest.raises(RuntimeError, match="Unexpected key"):
        nn.Linear(4, 4).load_state_dict(sl.SparseLinear(4, 4).state_dict())


def test_the_released_checkpoint_format_loads():
    model = nn.Sequential(sl.SparseLinear(3, 2), sl.SparseLinear(2, 2))
    model.load_state_dict(torch.load(ROOT / "tests/fixtures/model_v1.pt", weights_only=True))
    # Its weights count up from 0 along the rows, and its biases are ones.
    assert_equal(model(torch.tensor([[1.0, 0, 2]]).to_sparse()), [[25, 46]])


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(5, 3), (4, 4), (1, 3)], ids=str)
def test_from_linear_and_back(shape, bias):
    linear = nn.Linear(*shape, bias).eval().requires_grad_(False)
    layer = sl.SparseLinear.from_linear(linear, sparse_grad=True)
    back = layer.to_linear()
    assert_same_function(linear, layer)
    assert_same_function(linear, back)
    assert (layer.sparse_grad, layer.training, layer.weight.requires_grad) == (True, False, False)
    assert len({module.weight.data_ptr() for module in (linear, layer, back)}) == 3
    sl.SparseLinear(*shape, bias).load_state_dict(layer.state_dict())


def test_from_linear_takes_only_linear():
    with pytest.raises(TypeError, match=r"expected an nn\.Linear"):
        sl.SparseLinear.from_linear(nn.Embedding(3, 2))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
    ],
)
def test_pruning_and_parametrization(wrap):
    layer, x = wrap(sl.SparseLinear(6, 3)), batch_of([4, 2], 6)
    torch.testing.assert_close(layer(x), densified(x).float() @ layer.weight + layer.bias)


def test_a_device_without_kernels_warns_once(monkeypatch):
    monkeypatch.delitem(_backends.by_device, torch.device("cpu"))
    layer, x = sl.SparseLinear(6, 3), batch_of([4, 2], 6)
    with pytest.warns(UserWarning, match="on cpu: it has no kernels") as caught:  # noqa: PT031
        with torch.no_grad():
            layer(x)
        out = layer(x)
        out.sum().backward()
    assert len(caught) == 1
    torch.testing.assert_close(out, layer(x.to_dense()))
