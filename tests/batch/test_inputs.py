"""Everything that the layer accepts gives the dense result, and is left as it was."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import assert_equal, batch_of, densified, integers

import sparse_linear as sl

SCIPY_FORMATS = ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"]
LAYOUTS = {
    "dense": lambda x: x,
    "coo": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
    "csc": lambda x: x.to_sparse_csc(),
    "bsr": lambda x: x.to_sparse_bsr((2, 3)),
    "bsc": lambda x: x.to_sparse_bsc((2, 3)),
    "batch": sl.as_batch,
}


def matrix(*shape):
    return integers(*shape) * (torch.rand(shape) < 0.4)


def check_product(x, dense, device="cpu"):
    dense = torch.as_tensor(dense).double()
    weight, bias = integers(dense.shape[-1], 5), integers(5)
    out = sl.addmm(bias.to(device), x, weight.to(device))
    assert out.dtype == torch.float32
    assert_equal(out, dense @ weight.double() + bias)


@pytest.mark.parametrize("kind", ["matrix", "array"])
@pytest.mark.parametrize("name", SCIPY_FORMATS)
@pytest.mark.parametrize("shape", [(4, 6), (1, 6), (0, 6)], ids=str)
def test_scipy_formats(device, name, kind, shape):
    for dense in (matrix(*shape), torch.zeros(shape)):
        check_product(getattr(sp, f"{name}_{kind}")(dense.numpy()), dense, device)


def test_scipy_blocks(device):
    dense = matrix(4, 6)
    check_product(sp.bsr_array(dense.numpy(), blocksize=(2, 3)), dense, device)


@pytest.mark.parametrize(
    ("name", "shape"), [("coo", (6,)), ("csr", (6,)), ("dok", (6,)), ("coo", (2, 3, 6))], ids=str
)
def test_scipy_arrays_of_other_ranks(device, name, shape):
    dense = matrix(*shape)
    check_product(sp.coo_array(dense.numpy()).asformat(name), dense, device)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_torch_layouts(device, layout):
    for dense in (matrix(4, 6), torch.zeros(4, 6), torch.zeros(0, 6)):
        check_product(LAYOUTS[layout](dense.to(device)), dense, device)


@pytest.mark.parametrize("layout", ["dense", "coo", "batch"])
@pytest.mark.parametrize("shape", [(6,), (2, 3, 6), (2, 1, 3, 6), (2, 0, 6)], ids=str)
def test_leading_dimensions(device, layout, shape):
    dense = matrix(*shape)
    check_product(LAYOUTS[layout](dense.to(device)), dense, device)


@pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "bsc"])
def test_stacks_of_compressed_matrices(device, layout):
    # PyTorch requires as many entries in each.
    dense = (matrix(4, 6) != 0) * (integers(2, 3, 4, 6).abs() + 1)
    check_product(LAYOUTS[layout](dense.to(device)), dense, device)


@pytest.mark.parametrize("claims_coalesced", [False, True])
def test_coo_with_unsorted_and_repeated_entries(device, claims_coalesced):
    indices, values = [[1, 0, 1, 1], [2, 0, 2, 0]], [1.0, 2.0, 3.0, 4.0]
    x = torch.sparse_coo_tensor(
        indices, values, (2, 3), is_coalesced=claims_coalesced, check_invariants=False
    )
    check_product(x.to(device), [[2, 0, 0], [4, 0, 4]], device)
    check_product(sp.coo_array((values, indices), shape=(2, 3)), [[2, 0, 0], [4, 0, 4]], device)


@pytest.mark.parametrize("offset_type", [np.int32, np.int64, np.uint8])
@pytest.mark.parametrize("index_type", [np.int32, np.int64, np.int16, np.uint32, np.uint64, ">i4"])
def test_index_types(device, offset_type, index_type):
    offsets, indices = np.array([0, 3, 3], offset_type), np.array([2, 0, 2], index_type)
    x = sl.SparseBatch(offsets, indices, np.array([1.0, 2, 3]), (2, 3))
    check_product(x.to(device), [[2, 0, 4], [0, 0, 0]], device)


@pytest.mark.parametrize(
    "dtype", [bool, np.int8, np.uint8, np.uint16, np.int64, np.uint64, np.float64, np.longdouble]
)
def test_value_types(device, dtype):
    dense = matrix(4, 6).abs().numpy().astype(dtype)
    for kind in (sp.csr_array, sp.csc_array, sp.coo_array):
        check_product(kind(dense), dense.astype(float), device)


def test_dense_integers_are_cast():
    dense = matrix(4, 6).long()
    check_product(dense, dense)


def strided(array, folder):
    return np.repeat(array, 2)[::2]


def backwards(array, folder):
    return array[::-1].copy()[::-1]


def read_only(array, folder):
    return np.frombuffer(array.tobytes(), array.dtype)


def unaligned(array, folder):
    return np.frombuffer(b"-" + array.tobytes(), array.dtype, offset=1)


def memory_mapped(array, folder):
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r")


@pytest.mark.parametrize("lengths", [[3, 0, 5], [1]], ids=str)
@pytest.mark.parametrize("store", [strided, backwards, read_only, unaligned, memory_mapped])
def test_kinds_of_array(store, lengths, tmp_path):
    x = batch_of(lengths, 6)
    parts = [store(part.numpy(), tmp_path) for part in (x.offsets, x.indices, x.values)]
    check_product(sl.SparseBatch(*parts, x.shape), densified(x))


def test_strided_and_negated_tensors(device):
    x = batch_of([3, 0, 5], 6).to(device)
    weight, bias = integers(4, 6, device=device).T, integers(8, device=device)[::2]
    parts = (part.repeat_interleave(2)[::2] for part in (x.offsets, x.indices, x.values))
    want = densified(x) @ weight.cpu().double() + bias.cpu()
    with torch.no_grad():
        assert_equal(sl.addmm(bias, sl.SparseBatch(*parts, x.shape), weight), want)
        weight, bias = weight.contiguous(), bias.contiguous()
        assert_equal(sl.addmm(bias, x, torch._neg_view(-weight)), want)
        assert_equal(sl.addmm(torch._neg_view(-bias), x, weight), want)
        assert_equal(sl.addmm(bias, x.with_values(torch._neg_view(-x.values)), weight), want)


@pytest.mark.parametrize("vectorizer", ["CountVectorizer", "TfidfVectorizer"])
def test_vectorizer_output_is_used_untouched(vectorizer):
    from sklearn.feature_extraction import text  # bench/gpu_check.sh runs without it

    x = getattr(text, vectorizer)().fit_transform(["zebra apple zebra mango", "", "mango kiwi"])
    before = [array.copy() for array in (x.indptr, x.indices, x.data)]
    layer = sl.SparseLinear(x.shape[1], 3)
    out = layer(x)
    out.sum().backward()
    for array, copy in zip((x.indptr, x.indices, x.data), before, strict=True):
        np.testing.assert_array_equal(array, copy)
    torch.testing.assert_close(out, layer(torch.tensor(x.toarray())))


def test_csr_input_is_not_copied(tmp_path):
    x = sp.csr_array(matrix(4, 6).numpy())
    mapped = sp.csr_array(
        tuple(memory_mapped(array, tmp_path) for array in (x.data, x.indices, x.indptr)), x.shape
    )
    for source in (x, mapped):
        batch = sl.as_batch(source)
        assert batch.offsets.data_ptr() == source.indptr.ctypes.data
        assert batch.indices.data_ptr() == source.indices.ctypes.data
        assert batch.values.data_ptr() == source.data.ctypes.data
    tensor = matrix(4, 6).to_sparse_csr()
    assert sl.as_batch(tensor).indices.data_ptr() == tensor.col_indices().data_ptr()
    assert sl.as_batch(tensor).values.data_ptr() == tensor.values().data_ptr()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_scipy_may_sort_the_matrix_between_forward_and_backward(dtype):
    x = sp.csr_array((np.array([1, 2, 3], dtype), [2, 0, 1], [0, 3]), shape=(1, 3))
    layer = sl.SparseLinear(3, 1)
    out = layer(x)
    x.sort_indices()
    out.backward()
    assert_equal(layer.weight.grad, [[2], [3], [1]])


def test_tensor_subclasses_see_the_operations():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    x, weight = batch_of([2, 3], 4), integers(4, 2)
    with torch.no_grad():
        assert_equal(sl.addmm(None, x, weight.as_subclass(Watched)), densified(x) @ weight.double())
    assert "index_select" in seen
