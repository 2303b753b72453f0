"""Selecting rows, cat, dropout and normalize equal the dense operations, gradients included."""

import math

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from support import assert_equal, batch_of, densified, integers
from torch.autograd import gradcheck

import sparse_linear as sl

MASK = [True, False, False, True]
KEYS = [2, -1, slice(1, 3), slice(None, None, -2), slice(3, 1), [3, 0, 3, -2], [], MASK, [[0], [2]]]


def shaped(*shape, **types):
    flat = batch_of(torch.randint(5, (math.prod(shape[:-1]),)).tolist(), shape[-1], **types)
    return sl.SparseBatch(flat.offsets, flat.indices, flat.values, shape)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("shape", [(4, 5), (4, 3, 5), (4, 0, 5)], ids=str)
@pytest.mark.parametrize("key", KEYS, ids=str)
def test_rows(device, key, shape, requires_grad):
    x = shaped(*shape).to(device)
    want = densified(x).numpy()[key].copy()
    x.values.requires_grad_(requires_grad)
    forms = (
        [key] if isinstance(key, slice) else [key, np.array(key), torch.tensor(key, device=device)]
    )
    for form in forms:
        assert_equal(densified(x[form]), want)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.float64], ids=str)
def test_rows_of_any_type(dtype):
    x = shaped(4, 5, dtype=dtype, index_type=torch.int64)
    assert x[[3, 1]].dtype == dtype
    assert_equal(densified(x[[3, 1]]), densified(x)[[3, 1]])


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (4, IndexError, "no row 4 in 4"),
        ([0, -5], IndexError, "no row -5"),
        ([True], IndexError, "mask for 4 rows"),
        ([0.5], TypeError, "integers or a mask"),
        ((0, 1), TypeError, "only rows"),
    ],
)
def test_bad_rows(key, error, message):
    with pytest.raises(error, match=message):
        shaped(4, 5)[key]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("offset", [-1, 1, 2**40])
def test_rows_of_altered_offsets(offset, requires_grad):
    x = batch_of([2, 2], 5, index_type=torch.int64)
    x.values.requires_grad_(requires_grad)
    x.offsets[2] = offset
    with pytest.raises(ValueError, match="offsets must ascend"):
        x[1]


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((4,), 0), ((3, 4), 0), ((3, 4), 1), ((2, 3, 4), 1), ((2, 3, 4), -1)],
    ids=str,
)
def test_cat(device, shape, dim):
    def sized(size):
        sizes = list(shape)
        sizes[dim] = size
        return sizes

    first, last = shaped(*sized(2)).to(device), shaped(*sized(5), dtype=torch.float64).to(device)
    dense, empty = (integers(*sized(size), device=device) for size in (3, 0))
    joined = sl.cat([first, dense, empty, last], dim)
    assert joined.dtype == torch.float64
    assert_equal(
        densified(joined), torch.cat([densified(first), dense.cpu(), densified(last)], dim)
    )


def test_cat_takes_scipy_numpy_and_pandas():
    parts = [sp.eye_array(2), np.array([[2], [3]]), pd.DataFrame({"a": [4, 0], "b": [True, False]})]
    assert_equal(densified(sl.cat(parts, 1)), [[1, 0, 2, 4, 1], [0, 1, 3, 0, 0]])


@pytest.mark.parametrize(
    ("parts", "dim", "message"),
    [
        ([], 0, "at least one"),
        ([torch.ones(2, 3), torch.ones(2, 4)], 0, r"part 1 has shape \(2, 4\)"),
        ([torch.ones(2, 3), torch.ones(2)], 1, r"needs shape \(rows, 1\)"),
        ([torch.ones(2, 3)], 2, "no dim 2"),
        ([sp.csr_array((1, 2**30))] * 2, 1, "features; the limit"),
    ],
)
def test_bad_cat(parts, dim, message):
    with pytest.raises((ValueError, IndexError), match=message):
        sl.cat(parts, dim)


def test_dropout(device):
    x = sl.one_hot(torch.zeros(4000, dtype=torch.int64, device=device), 10**9)
    values = sl.dropout(x, 0.75).values
    assert set(values.tolist()) == {0, 4}
    assert 0.9 < values.mean() < 1.1
    assert_equal(sl.dropout(x, training=False).values, x.values)
    assert sl.dropout(x.to(torch.int64)).dtype == torch.float32


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, math.inf])
@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_normalize(device, p, scale):
    values = torch.tensor([1.0, 2, -4, 0, 5, -5], device=device)
    x = sl.SparseBatch([0, 3, 3, 4, 6], [2, 2, 0, 1, 1, 1], [1] * 6, (4, 3)).to(device)
    want = torch.nn.functional.normalize(densified(x.with_values(values)), p, dim=-1)
    got = sl.normalize(x.with_values(values.requires_grad_() * scale), p)
    torch.testing.assert_close(densified(got).float(), want.float())
    assert torch.autograd.grad(got.values.sum(), values)[0].isfinite().all()


def test_normalize_counts():
    assert_equal(densified(sl.normalize(sp.csr_array([[1, 3]]), 1)), [[0.25, 0.75]])


@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_gradients_reach_the_values(p):
    x = batch_of([3, 0, 4], 3)

    def function(values, dense):
        torch.manual_seed(0)
        joined = sl.cat([x.with_values(values), dense], 1)
        kept = sl.dropout(sl.normalize(joined[[2, 0, 2]], p), 0.2)
        return sl.cat([kept, joined]).to_dense()

    dense = torch.tensor([[0.3], [0.0], [0.7]], dtype=torch.float64, requires_grad=True)
    assert gradcheck(function, (torch.randn(7, dtype=torch.float64, requires_grad=True), dense))
