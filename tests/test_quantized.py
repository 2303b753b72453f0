"""The int8 layer: its rounding, its kernels, and what it shares with the float one."""

import copy
import pickle

import pytest
import scipy.sparse as sp
import torch
from support import COMPILER_WARNINGS, ROOT, assert_equal, batch_of, densified, integers, shifted
from torch import nn
from torch.testing import assert_close
from twins import behind

import sparse_linear as sl
from sparse_linear._quantized import product as quantized

pytestmark = COMPILER_WARNINGS
from_float = sl.QuantizedSparseLinear.from_float


def weight_of(layer):
    packed = layer.packed.cpu()
    scale, offset = packed[:, -8:].contiguous().view(torch.float32).double().T
    return packed[:, : layer.out_features] * scale[:, None] + offset[:, None]


def exact_layer(features, width, bias=True):
    """Its sums are integers, so every order gives the same."""
    layer = sl.QuantizedSparseLinear(features, width, bias)
    layer.packed.random_(-128, 128)[:, -8:] = integers(features, 2).view(torch.int8)
    layer.bias = integers(width) if bias else None
    return layer


def expected(layer, x):
    return densified(x) @ weight_of(layer) + (0 if layer.bias is None else layer.bias.cpu())


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_every_width_and_alignment(kernel_device, index_type):
    x = batch_of([3, 0, 150, 1, 1, 70, 0], 9, index_type=index_type)
    for width in [*range(20), 31, 32, 33, 64, 65, 127, 128, 129, 200, 2100]:
        layer = exact_layer(9, width, bias=width % 3 > 0).to(kernel_device)
        if width % 8 == 0 and index_type is torch.int32:
            layer.packed = shifted(layer.packed.view(torch.int32)).view(torch.int8)
        assert_equal(layer(x.to(kernel_device)), expected(layer, x), f"width {width}")


@pytest.mark.parametrize("lengths", [[20_000, 3], [40] * 300, [1] * 3000], ids=len)
def test_a_weight_past_the_cache_gives_the_same_bits_on_any_threads(instruction_set, lengths):
    layer, x = from_float(sl.SparseLinear(20_000, 272)), batch_of(lengths, 20_000)
    results = [(torch.set_num_threads(threads), layer(x))[1] for threads in (1, 2, 3)]
    assert all(torch.equal(results[0], other) for other in results[1:])
    want = torch.from_numpy(x.to_scipy() @ weight_of(layer).numpy()) + layer.bias
    assert_close(results[0].double(), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("features", [0, 4])
@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_nothing_stored(device, features, lengths):
    layer = from_float(sl.SparseLinear(features, 3, device=device))
    assert_equal(layer(batch_of(lengths, features).to(device)), layer.bias.expand(len(lengths), 3))


@pytest.mark.parametrize("column", [-1, 5])
def test_a_column_that_was_changed_later_is_never_read(kernel_device, column):
    layer, x = exact_layer(5, 3).to(kernel_device), batch_of([2, 1], 5).to(kernel_device)
    x.indices[1] = column
    try:
        out = layer(x)
    except IndexError:
        return  # the CPU's kernels raise, and the others cannot
    assert out.isnan().tolist() == [[True] * 3, [False] * 3]


def test_a_mapped_file_may_put_the_weight_at_any_address(instruction_set):
    layer, x = exact_layer(9, 5), batch_of([3, 4], 9)
    want, layer.packed = expected(layer, x), shifted(layer.packed)
    assert_equal(layer(x), want)


def test_the_cuda_kernels_refuse_such_an_address(cuda_device):
    layer = exact_layer(9, 5).to(cuda_device)
    layer.packed = shifted(layer.packed)
    with pytest.raises(ValueError, match="aligned to four bytes"):
        layer(batch_of([3], 9).to(cuda_device))


def test_each_weight_is_within_half_a_step_and_flat_rows_are_exact(monkeypatch):
    monkeypatch.setattr(quantized, "_CHUNK", 100)
    layer = sl.SparseLinear(9, 40)
    weight = layer.weight.data.normal_()
    weight *= torch.tensor([0, 0, 1e-42, 1e-30, 1, 1, 1e3, 1e30, 1])[:, None]
    weight[1], weight[5] = -0.3, weight[5] + 50
    error = (weight_of(from_float(layer)) - weight).abs().amax(1)
    rounding = weight.abs().amax(1) * 2**-22 + 2e-43
    assert (error <= (weight.amax(1) - weight.amin(1)).double() / 510 + rounding).all()
    assert error[:2].tolist() == [0, 0]


def test_it_is_small_and_shares_nothing_with_its_source():
    layer = sl.SparseLinear(1000, 128)
    small, x = from_float(layer), batch_of([3], 1000)
    assert layer.weight.nbytes > 3.5 * sum(t.nbytes for t in small.state_dict().values())
    before = small(x)
    layer.reset_parameters()
    assert_equal(small(x), before)
    assert list(small.parameters()) == []


def test_deferred_rows_are_quantized_up_to_date(defer_small_weights):
    twins = behind()
    assert_close(weight_of(from_float(twins.layer)), twins.oracle.detach(), rtol=0, atol=0.003)


@pytest.mark.parametrize("number", [torch.nan, torch.inf, -torch.inf, 1e300])
def test_a_weight_that_is_not_finite_is_refused(number):
    layer = sl.SparseLinear(5, 3, dtype=torch.float64)
    layer.weight.data[3, 1] = number
    with pytest.raises(ValueError, match="row 3 of the weight has a NaN, an infinity"):
        from_float(layer)


def test_every_kind_of_input(real_device):
    layer, dense = exact_layer(7, 3).to(real_device), integers(2, 4, 7).relu()
    want = dense.double() @ weight_of(layer) + layer.bias.cpu()
    for x in (dense, dense.long(), dense.double().to_sparse(), sl.as_batch(dense.half())):
        assert_equal(layer(x.to(real_device)), want)
    for x in (sp.csr_matrix(dense[0].numpy()), sp.coo_array(dense[0].long().numpy())):
        assert_equal(layer(x), want[0])
    assert_equal(layer(dense[0, 0].to(real_device)), want[0, 0])
    with pytest.raises(ValueError, match=r"has 4 features .* expects 7"):
        layer(dense[0].T.to(real_device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_a_cast_changes_only_the_type_of_the_output(dtype):
    source, x = sl.SparseLinear(7, 3), batch_of([9, 9], 7)
    layer = from_float(source)
    cast = nn.Sequential(copy.deepcopy(layer)).to(dtype)[0]
    assert_close(cast.state_dict(), layer.state_dict(), rtol=0, atol=0)
    assert cast(x).dtype == from_float(source.to(dtype))(x).dtype == dtype
    assert_equal(cast(x), layer(x))
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16


@pytest.mark.parametrize("way", ["copy", "mmap", "safetensors", "to_empty"])
def test_saving_and_loading(tmp_path, way):
    layer, x, path = from_float(sl.SparseLinear(7, 7)), batch_of([3, 2], 7), tmp_path / "layer"
    empty = sl.QuantizedSparseLinear(7, 7, device=None if way == "copy" else "meta")
    if way == "safetensors":
        from safetensors.torch import load_file, save_file

        save_file(layer.state_dict(), path)
        state = load_file(path)
    else:
        torch.save(layer.state_dict(), path)
        state = torch.load(path, mmap=way == "mmap", weights_only=True)
    if way == "to_empty":
        empty.to_empty(device="cpu")
    empty.load_state_dict(state, assign=empty.packed.is_meta)
    assert_equal(empty(x), layer(x))
    assert_equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    assert (empty.packed.data_ptr() == state["packed"].data_ptr()) == (
        way in ("mmap", "safetensors")
    )


def test_a_stored_checkpoint_means_the_same():
    saved, layer = torch.load(ROOT / "tests/fixtures/quantized.pt"), sl.QuantizedSparseLinear(2, 3)
    layer.load_state_dict(saved)
    assert_equal(layer(torch.eye(2)), [[1, 101, 256], [-509, 1, -7]])


def test_a_layer_that_was_not_loaded_gives_nan_and_a_wrong_checkpoint_is_refused():
    layer, source = sl.QuantizedSparseLinear(7, 3), sl.SparseLinear(7, 3)
    assert layer(batch_of([1], 7)).isnan().all()
    with pytest.raises(RuntimeError, match="weight is not quantized"):
        layer.load_state_dict(source.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match=r"packed must be torch\.int8"):
        layer.load_state_dict({k: v.half() for k, v in from_float(source).state_dict().items()})
    with pytest.raises(TypeError, match="from_linear"):
        from_float(nn.Linear(7, 3))


def test_asking_for_a_gradient_is_refused():
    layer, x = exact_layer(7, 3), batch_of([2], 7)
    learned = x.with_values(x.values.clone().requires_grad_())
    assert_equal(layer(learned).relu_(), layer(x).relu())
    for ask in (
        lambda: layer(learned).sum().backward(),
        lambda: layer(torch.ones(7, requires_grad=True)).sum().backward(),
        lambda: torch.func.grad(lambda values: layer(x.with_values(values)).sum())(x.values),
        layer.requires_grad_,
    ):
        with pytest.raises(RuntimeError, match="is for inference, and has no gradient"):
            ask()


def test_compiled_traced_and_mapped(real_device):
    torch.compiler.reset()
    layer = exact_layer(7, 3).to(real_device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ([3, 0, 4], [2] * 5):
        x = batch_of(lengths, 7).to(real_device)
        for out in (compiled(x), compiled(x.to_dense()), torch.fx.symbolic_trace(layer)(x)):
            assert_equal(out, expected(layer, x))
    assert_equal(torch.vmap(layer)(x.to_dense()), expected(layer, x))


def test_a_checkpoint_of_another_width_is_refused_without_a_bias():
    saved = from_float(sl.SparseLinear(20, 5, bias=False)).state_dict()
    with pytest.raises(RuntimeError, match="size mismatch for outputs"):
        sl.QuantizedSparseLinear(20, 8, bias=False).load_state_dict(saved)


def test_the_bias_has_no_gradient_either():
    layer = from_float(sl.SparseLinear(20, 5))
    layer.bias.requires_grad_()
    with pytest.raises(RuntimeError, match="is for inference"):
        layer(sl.one_hot([3], 20)).sum().backward()
