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
from sparse_linear._core import kernels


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
    monkeypatch.delitem(kernels.by_device, torch.device("cpu"))
    layer, x = sl.SparseLinear(6, 3), batch_of([4, 2], 6)
    with pytest.warns(UserWarning, match="on cpu: it has no kernels") as caught:  # noqa: PT031
        with torch.no_grad():
            layer(x)
        out = layer(x)
        out.sum().backward()
    assert len(caught) == 1
    torch.testing.assert_close(out, layer(x.to_dense()))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (nn.EmbeddingBag, {}, r"mode='mean'.*sl.normalize"),
        (nn.EmbeddingBag, {"mode": "max"}, "mode='max'"),
        (nn.EmbeddingBag, {"mode": "sum", "padding_idx": -1}, "padding_idx=4.*ignore_index=4"),
        (nn.Embedding, {"padding_idx": 0}, "padding_idx=0.*ignore_index=0"),
        (nn.Embedding, {"max_norm": 1.0}, "max_norm"),
        (nn.Embedding, {"scale_grad_by_freq": True}, "scale_grad_by_freq"),
    ],
)
def test_from_embedding_refuses_options_that_it_cannot_keep(kind, options, message):
    table = kind(5, 3, **options)
    with pytest.raises(ValueError, match=message) as caught:
        sl.SparseLinear.from_embedding(table)
    assert "table.weight" in str(caught.value)
    assert_equal(sl.SparseLinear.from_embedding(table.weight).weight, table.weight)


def test_the_advice_for_a_padded_mean_bag_is_right():
    bag, ids = nn.EmbeddingBag(5, 3, padding_idx=0), torch.tensor([[1, 4, 4, 0], [0, 0, 0, 0]])
    layer = sl.SparseLinear.from_embedding(bag.weight)
    got, want = layer(sl.normalize(sl.multi_hot(ids, 5, ignore_index=0), p=1)), bag(ids)
    (got.exp() + want.exp()).sum().backward()
    torch.testing.assert_close((got, layer.weight.grad), (want, bag.weight.grad))


def subclass(module, **methods):
    module.__class__ = type("Subclass", (type(module),), methods)


CHANGES_TO_OUTPUT = [
    lambda m: subclass(m, forward=lambda self, x: 0),
    lambda m: setattr(m, "forward", abs),
    lambda m: m.register_forward_hook(print),
    lambda m: m.register_forward_pre_hook(print),
]
CHANGES_TO_TRAINING = [
    lambda m: m.register_full_backward_hook(print),
    lambda m: [*m.parameters()][-1].register_hook(print),
    lambda m: prune.l1_unstructured(m, "weight", 0.5),
    nn.utils.parametrizations.weight_norm,
]


@pytest.mark.parametrize("change", CHANGES_TO_OUTPUT + CHANGES_TO_TRAINING)
@pytest.mark.parametrize("kind", [nn.Linear, nn.Embedding])
def test_a_module_that_does_more_is_not_copied(kind, change):
    module = kind(5, 3)
    copy_of = sl.SparseLinear.from_linear if kind is nn.Linear else sl.SparseLinear.from_embedding
    subclass(module)  # which in itself changes nothing
    assert copy_of(module).weight.shape == (5, 3)
    change(module)
    with pytest.raises(ValueError, match="cannot keep"):
        copy_of(module)


@pytest.mark.parametrize("change", CHANGES_TO_OUTPUT)
@pytest.mark.parametrize(
    "copy_of", [sl.SparseLinear.to_linear, sl.QuantizedSparseLinear.from_float]
)
def test_a_layer_that_does_more_is_not_copied(copy_of, change):
    change(layer := sl.SparseLinear(5, 3))
    with pytest.raises(ValueError, match="load its state dict into a new SparseLinear"):
        copy_of(layer)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_to_linear_takes_a_pruned_weight_as_it_is_after_a_step(mode):
    layer = prune.l1_unstructured(sl.SparseLinear(5, 3), "weight", 0.5)
    layer.weight_orig.data += 1
    with mode():
        linear = layer.to_linear()
    assert linear.weight.requires_grad
    assert_equal(linear.weight.T, layer.weight_orig * layer.weight_mask)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: prune.l1_unstructured(m, "weight", 0.5),
        lambda m: parametrize.register_parametrization(m, "weight", nn.Tanh()),
        lambda m: nn.utils.parametrizations.weight_norm(m, dim=None),
    ],
)
def test_a_square_checkpoint_of_a_wrapped_linear_is_refused(wrap):
    layer, saved = wrap(sl.SparseLinear(4, 4)), wrap(sl.SparseLinear(4, 4))
    with pytest.raises(RuntimeError, match="is square"):
        layer.load_state_dict(wrap(nn.Linear(4, 4)).state_dict(), strict=False)
    layer.load_state_dict(saved.state_dict())
    assert_same_function(layer, saved)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("extra", [None, "child", "subclass"])
def test_zero_grad_reaches_every_parameter(extra, set_to_none):
    other = torch.nn.Linear(1, 1)

    class WithOthers(sl.SparseLinear):
        def parameters(self, recurse=True):
            return [*super().parameters(recurse), *other.parameters()]

    layer = (WithOthers if extra == "subclass" else sl.SparseLinear)(5, 3, False)
    layer.child = other if extra == "child" else None
    parameters = [*layer.parameters()]
    assert len(parameters) == (3 if extra else 1)
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    layer.zero_grad(set_to_none)
    assert all(p.grad is None if set_to_none else not p.grad.any() for p in parameters)


def test_zero_grad_on_a_replica_warns_as_pytorch_s_does():
    replica = sl.SparseLinear(5, 3, False)._replicate_for_data_parallel()
    replica._parameters["bias"] = None
    with pytest.warns(UserWarning, match="has no effect"):
        replica.zero_grad()
