"""Indexing, sums and products of a batch equal those of its dense form."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import DTYPES, assert_equal, batch_of, densified, integers

import sparse_linear as sl

S = np.s_


def cube(device, features=7):
    x = batch_of([3, 0, 9, 1, 4, 2], features).to(device)
    values = x.values.requires_grad_()
    return sl.SparseBatch(x.offsets, x.indices, values, (3, 2, features))


def assert_same_with_gradients(got, want, values):
    got = densified(got) if isinstance(got, sl.SparseBatch) else got.cpu()
    assert_equal(got, want)
    upstream = integers(*want.shape)
    assert_equal(*(torch.autograd.grad((y * upstream).sum(), values)[0] for y in (got, want)))


@pytest.mark.parametrize("features", [7, 50])
@pytest.mark.parametrize(
    "key",
    [
        *(S[..., 2:5], S[..., ::3], S[..., 5:2], S[..., -3:], S[..., 3], S[..., -1], S[...], ()),
        *(S[..., [4, 0, 4, -1]], S[..., []], S[:, :, np.array([6, 1], np.uint8)]),
        *(S[[2, 0], :, 1:4], S[1, 0], S[1, 1, 2], S[1, :, [3, 2]], S[:, 1], S[1:, [1, 1, 0]]),
        *(S[[True, False, True], ..., 3], S[[2, 2], ...], S[np.array([[0, 2], [1, 1]]), 0, :5]),
    ],
    ids=str,
)
def test_indexing(real_device, features, key):
    x = cube(real_device, features)
    as_longs = [k.astype(int) if isinstance(k, np.ndarray) else k for k in np.index_exp[key]]
    assert_same_with_gradients(x[key], densified(x)[tuple(as_longs)], x.values)


def test_masks_and_negative_steps():
    x = batch_of([3, 0, 9], 7)
    mask = x.sum(0) > 0
    assert_equal(densified(x[:, mask]), densified(x)[:, mask])
    assert_equal(densified(x[::-1, 5::-2]), densified(x).numpy()[::-1, 5::-2].copy())
    assert_equal(densified(x[2][1:4]), densified(x)[2, 1:4])
    assert [row.nnz for row in x] == [3, 0, 9]


def test_columns_cost_nothing_for_each_feature():
    x = sl.one_hot([2**31 - 2, 5], 2**31 - 1)
    assert x[:, 6:].indices.tolist() == [2**31 - 8]
    assert_equal(densified(x[:, [5, -1]]), [[0, 1], [1, 0]])


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (S[:, 7], IndexError, "no column 7 in 7"),
        (S[:, [0, -8]], IndexError, "no column -8"),
        (S[:, [True]], IndexError, "a mask for 7 columns"),
        (S[:, [0.5]], TypeError, "columns must be integers"),
        (S[:, [[0]]], IndexError, "must be a vector"),
        (S[[0], [1]], IndexError, r"x\[rows\]\[:, columns\]"),
        (S[0, 0, 0], IndexError, "too many"),
        (S[..., ...], IndexError, "too many"),
    ],
)
def test_bad_keys(key, error, message):
    with pytest.raises(error, match=message):
        batch_of([3, 0], 7)[key]


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("dim", [None, 0, 1, -1, (0, 2), [1, 0]], ids=str)
def test_sum(real_device, dim, keepdim):
    x = cube(real_device)
    assert_same_with_gradients(x.sum(dim, keepdim), densified(x).sum(dim, keepdim), x.values)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.uint8, torch.bool])
def test_a_long_sum_neither_rounds_nor_overflows(dtype):
    x = sl.multi_hot(torch.arange(60_000)[None], 60_000)
    values = torch.full([x.nnz], 0.1 if dtype.is_floating_point else 1).to(dtype)
    total = x.with_values(values).sum(1)
    assert total.dtype == values.sum().dtype
    assert_equal(total, values.double().sum()[None])


def test_bad_dims():
    with pytest.raises(IndexError, match="no dim 2"):
        batch_of([1], 3).sum(2)
    with pytest.raises(ValueError, match="twice"):
        batch_of([1], 3).sum((1, -1))


@pytest.mark.parametrize("shape", [(7, 3), (7,)])
def test_matmul(device, shape):
    x, dense = cube(device), integers(*shape, device=device).requires_grad_()
    for wanted in (x.values, dense):
        assert_same_with_gradients(x @ dense, densified(x) @ dense.cpu().double(), wanted)


def test_matmul_with_other_things():
    x = batch_of([3, 0], 7)
    assert_equal(x @ np.ones(7), x.sum(1))
    with pytest.raises(TypeError, match="must be a dense tensor or array, but is SparseBatch"):
        x @ x
    with pytest.raises(ValueError, match="has 7 features"):
        x @ torch.ones(6, 2)


@pytest.mark.parametrize(
    "call",
    [
        *(
            np.sum,
            np.mean,
            np.max,
            np.asarray,
            np.count_nonzero,
            np.ndim,
            np.size,
            np.isnan,
            np.any,
        ),
        *(np.linalg.norm, sum, sp.csr_array),
        lambda x: np.concatenate([x, x]),
        lambda x: np.array([x, x]),
        lambda x: np.ones(7) + x,
        lambda x: np.ones((1, 2)) @ x,
    ],
)
def test_numpy_and_python_refuse_what_they_would_get_wrong(call):
    x = batch_of([3, 1], 7)
    assert np.shape(x) == (2, 7)
    with pytest.raises((TypeError, ValueError)):
        call(x)


def test_what_reads_a_batch_as_a_sequence_gets_its_elements():
    x = batch_of([3, 1], 7)
    assert_equal(torch.as_tensor(x), densified(x))
    assert_equal(sum(x[0]), densified(x)[0].sum())


def test_a_boolean_entry_that_is_repeated_counts_once():
    true, want = np.ones(4, bool), [[1, 1], [0, 1]]
    coo = sp.coo_array((true, ([0, 0, 1, 0], [1, 0, 1, 1])), shape=(2, 2))
    csr = sp.csr_array((true, [1, 0, 1, 1], [0, 3, 4]), shape=(2, 2))
    csc = sp.csc_array((true, [0, 0, 1, 0], [0, 1, 4]), shape=(2, 2))
    for matrix in (coo, csr, csc, torch.sparse_coo_tensor(np.stack(coo.coords), true)):
        assert_equal(sl.addmm(None, matrix, torch.eye(2)), want)
        assert_equal(densified(sl.cat([matrix], 1)), want)
        assert_equal(densified(sl.data.SparseDataset(matrix)[:][0]), want)
    own = sl.SparseBatch(csr.indptr, csr.indices, true, (2, 2))  # whose repeats add up
    assert own.to_scipy().toarray().tolist() == own.to_dense().tolist() == [[1, 2], [0, 1]]


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy, sp.csr_array])
def test_wide_unsigned_parts(dtype, form):
    numbers = np.array([[np.iinfo(dtype).max, 0], [0, 3]], dtype)
    for other in (-np.ones((2, 1), np.int8), np.ones((2, 1)), numbers):
        joined = sl.cat([form(numbers), other], 1)
        assert_equal(joined.to_dense().double(), np.c_[numbers.astype(float), other])


def test_a_loop_gives_its_rows():
    dense = torch.arange(6.0).view(3, 2)
    assert [row.to_dense().tolist() for row in sl.as_batch(dense)] == dense.tolist()
