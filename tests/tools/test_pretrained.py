"""Loaders that go around `load_state_dict`: Hugging Face's `from_pretrained`, and accelerate's."""

import inspect
import os

import pytest
import torch
from safetensors.torch import save_file
from support import assert_equal, batch_of
from torch import nn

import sparse_linear as sl

os.environ["HF_HUB_OFFLINE"] = "1"

import accelerate
import transformers

SQUARE, OBLONG = (64, 64), (400, 16)
each_shape = pytest.mark.parametrize("shape", [SQUARE, OBLONG], ids=str)
UNMARKED = r"is square and has no weight_is_in_by_out.*from_linear"


class Config(transformers.PretrainedConfig):
    model_type = "sparse_linear_test"


class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config, make=None):
        super().__init__(config)
        self.other = nn.Linear(2, 2)
        if make is not None:
            self.layer = make()
        self.post_init()


def saved(folder, make):
    model = Model(Config(), make)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    model.save_pretrained(folder)
    return model


def loaded(folder, *shape, layer_options=None, kind=Model, **options):
    def make():
        return sl.SparseLinear(*shape, **(layer_options or {}))

    return kind.from_pretrained(folder, make, **options)


def assert_fresh(tensor, features):
    """Uniform within the bound, which no leftover memory is once it has been made NaN."""
    scaled = tensor.detach().float() * features**0.5
    assert 0.7 < scaled.abs().max() <= 1.01
    assert 0.4 < scaled.std() < 0.75


def assert_same(layer, original):
    torch.testing.assert_close(layer.state_dict(), original.state_dict(), rtol=0, atol=0)
    x = batch_of([3, 0, 2], layer.in_features)
    assert_equal(layer(x), original(x))


@pytest.fixture(autouse=True)
def _empty_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@each_shape
@pytest.mark.parametrize("layer_options", [{}, {"device": "cpu"}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_new_layer_is_initialized(tmp_path, shape, layer_options, dtype):
    original = saved(tmp_path, None)
    model = loaded(tmp_path, *shape, layer_options=layer_options, dtype=dtype)
    assert_fresh(model.layer.weight, shape[0])
    assert_fresh(model.layer.bias, shape[0])
    assert_equal(model.other.weight, original.other.weight)
    assert model.layer.weight.dtype == dtype
    assert [buffer.item() for buffer in model.layer.buffers()] == [1] * (shape == SQUARE)


@each_shape
def test_only_the_missing_parameter_is_initialized(tmp_path, shape):
    original = saved(tmp_path, lambda: sl.SparseLinear(*shape, bias=False))
    layer = loaded(tmp_path, *shape).layer
    assert_equal(layer.weight, original.layer.weight)
    assert_fresh(layer.bias, shape[0])


@each_shape
def test_a_resized_weight_is_initialized(tmp_path, shape):
    original = saved(tmp_path, lambda: sl.SparseLinear(7, shape[1]))
    layer = loaded(tmp_path, *shape, ignore_mismatched_sizes=True).layer
    assert_fresh(layer.weight, shape[0])
    assert_equal(layer.bias, original.layer.bias)


def test_the_models_own_initialization_wins(tmp_path):
    class Zeroed(Model):
        def _init_weights(self, module):
            if isinstance(module, sl.SparseLinear):
                module.weight.data.zero_()

    saved(tmp_path, None)
    layer = loaded(tmp_path, *OBLONG, kind=Zeroed).layer
    assert not layer.weight.any()
    assert_fresh(layer.bias, OBLONG[0])


def test_a_tied_weight_is_left_to_its_owner(tmp_path):
    class Tied(Model):
        def post_init(self):
            self._tied_weights_keys = {"layer.weight": "other.weight"}
            self.config.tie_word_embeddings = True
            super().post_init()

    original = saved(tmp_path, None)
    model = loaded(tmp_path, 2, 2, kind=Tied)
    assert model.layer.weight is model.other.weight
    assert_equal(model.layer(torch.eye(2)), original.other.weight + model.layer.bias)


@each_shape
def test_building_or_inspecting_a_model_keeps_its_weights(shape):
    linear = nn.Linear(*shape)
    layer = Model(Config(), lambda: sl.SparseLinear.from_linear(linear)).layer
    assert_equal(layer.weight, linear.weight.T)
    emptied = sl.SparseLinear(*shape, device="meta").to_empty(device="cpu")
    nn.init.zeros_(emptied.weight)
    inspect.getmembers(emptied)
    assert not emptied.weight.any()
    emptied.load_state_dict(layer.state_dict())
    assert_same(Model(Config(), lambda: emptied).layer, layer)


@each_shape
def test_init_weights_fills_an_emptied_layer(shape):
    with torch.device("meta"):
        model = Model(Config(), lambda: sl.SparseLinear(*shape))
    model.to_empty(device="cpu").init_weights()
    assert_fresh(model.layer.weight, shape[0])


@each_shape
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.usefixtures("defer_small_weights")
def test_round_trip_with_updates_pending(tmp_path, shape, dtype):
    def trained(model, updates):
        optimizer = sl.optim.SGD(model.parameters(), lr=0.5, momentum=0.5, updates=updates)
        for column in range(3):
            optimizer.zero_grad()
            model.layer(sl.one_hot([column], shape[0])).sum().backward()
            optimizer.step()
        return optimizer.pending_steps(model.layer.weight)

    original = Model(Config(), lambda: sl.SparseLinear(*shape, sparse_grad=True))
    twin = Model(Config(), lambda: sl.SparseLinear(*shape, sparse_grad=True))
    twin.load_state_dict(original.state_dict())
    assert (trained(original, "deferred"), trained(twin, "dense")) == (3, 0)
    original.save_pretrained(tmp_path, max_shard_size=100)
    model = loaded(tmp_path, *shape, layer_options={"sparse_grad": True}, dtype=dtype)
    torch.testing.assert_close(model.layer.weight, twin.layer.weight.to(dtype))
    assert_same(model.layer, original.layer.to(dtype))
    trained(model, "dense"), trained(original, "dense")
    assert_same(model.layer, original.layer)


@each_shape
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("ignore", [False, True])
def test_a_checkpoint_of_linear_is_refused(tmp_path, shape, bias, ignore):
    saved(tmp_path, lambda: nn.Linear(*shape, bias))
    with pytest.raises(RuntimeError) as caught:
        loaded(tmp_path, *shape, bias, ignore_mismatched_sizes=ignore)
    # transformers raises its own error about the shapes on top of ours.
    assert "SparseLinear.from_linear" in str(caught.value.__context__ or caught.value)


def test_a_layer_left_on_disk(tmp_path):
    options = {"device_map": {"other": "cpu", "layer": "disk"}, "offload_folder": tmp_path / "off"}
    original = saved(tmp_path / "ours", lambda: sl.SparseLinear(*SQUARE))
    x = torch.eye(SQUARE[0])
    assert_equal(loaded(tmp_path / "ours", *SQUARE, **options).layer(x), original.layer(x))
    saved(tmp_path / "dense", lambda: nn.Linear(*SQUARE))
    with pytest.raises(RuntimeError, match=UNMARKED):
        loaded(tmp_path / "dense", *SQUARE, **options)


BIRTHS = {
    "real": lambda: torch.device("cpu"),
    "meta": lambda: torch.device("meta"),
    "empty": accelerate.init_empty_weights,
}
LOADERS = [accelerate.load_checkpoint_in_model, accelerate.load_checkpoint_and_dispatch]


def through_accelerate(folder, source, birth, load):
    save_file(nn.Sequential(source).state_dict(), folder / "a.safetensors", {"format": "pt"})
    with BIRTHS[birth]():
        model = nn.Sequential(sl.SparseLinear(source.in_features, source.out_features))
    load(model, str(folder / "a.safetensors"), device_map={"": "cpu"})
    return model[0]


@each_shape
@pytest.mark.parametrize("birth", BIRTHS)
@pytest.mark.parametrize("load", LOADERS)
def test_accelerate_loads_ours_and_refuses_linears(tmp_path, shape, birth, load):
    original = sl.SparseLinear(*shape)
    assert_same(through_accelerate(tmp_path, original, birth, load), original)
    error, message = (RuntimeError, UNMARKED) if shape == SQUARE else (ValueError, "shape")
    for use in (lambda layer: layer(torch.ones(shape[0])), nn.Module.state_dict, nn.Module.half):
        with pytest.raises(error, match=message):
            use(through_accelerate(tmp_path, nn.Linear(*shape), birth, load))


def test_a_refused_weight_cannot_be_converted_or_transformed(tmp_path):
    layer = through_accelerate(tmp_path, nn.Linear(*SQUARE), "empty", LOADERS[0])
    with pytest.raises(RuntimeError, match=UNMARKED):
        layer.to_linear()
    with pytest.raises(RuntimeError, match=UNMARKED):
        torch.func.vmap(layer)(torch.eye(SQUARE[0]))


def test_accelerate_keeps_a_layer_that_its_checkpoint_lacks(tmp_path):
    save_file({"0.bias": torch.ones(4)}, tmp_path / "a.safetensors", {"format": "pt"})
    model = nn.Sequential(sl.SparseLinear(4, 4))
    weight = model[0].weight.clone()
    LOADERS[1](model, str(tmp_path / "a.safetensors"), device_map={"": "cpu"})
    assert_equal(model(torch.eye(4)), weight + 1)


def test_a_square_meta_layer_takes_a_weight_that_is_lent_or_assigned():
    layer, weight = sl.SparseLinear(4, 4, False, "meta"), nn.Parameter(torch.randn(4, 4))
    assert_equal(torch.func.functional_call(layer, {"weight": weight}, torch.eye(4)), weight)
    layer.weight = weight
    assert_equal(layer(torch.eye(4)), weight)
    assert_equal(layer.state_dict()["weight_is_in_by_out"], [1])


@pytest.mark.parametrize("odd_bytes", [0, 1])
def test_the_tables_of_a_loaded_model_defer(tmp_path, odd_bytes, defer_small_weights):
    config = transformers.GPT2Config(vocab_size=99, n_positions=9, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    saved = (file := tmp_path / "model.safetensors").read_bytes()
    size = int.from_bytes(saved[:8], "little")  # older writers did not pad the header
    header = saved[8 : 8 + size] + b" " * odd_bytes
    file.write_bytes(len(header).to_bytes(8, "little") + header + saved[8 + size :])
    ours, stock = (transformers.GPT2Model.from_pretrained(tmp_path) for _ in range(2))
    optimizer = sl.optim.SGD(sl.convert(ours).parameters(), 0.1, 0.9, updates="deferred")
    for model, each in ((ours, optimizer), (stock, torch.optim.SGD(stock.parameters(), 0.1, 0.9))):
        for first in range(3):
            each.zero_grad()
            model(torch.tensor([[first, 7]]))[0].sin().mean().backward()
            each.step()
    assert optimizer.pending_steps(ours.wte.weight) == 3
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_a_loaded_table_keeps_a_view_that_was_taken_of_it(tmp_path):
    config = transformers.GPT2Config(vocab_size=99, n_positions=9, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    table = sl.convert(transformers.GPT2Model.from_pretrained(tmp_path)).wte
    row, before = table.weight.detach()[7], table.weight[7].clone()
    optimizer = sl.optim.SGD(table.parameters(), 1.0)
    table(torch.tensor([7])).sum().backward()
    optimizer.step()
    torch.testing.assert_close(row, before - 1)
