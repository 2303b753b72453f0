import copy
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import assert_equal, batch_of, densified
from torch.utils import _pytree as pytree

import sparse_linear as sl


@pytest.fixture
def x():
    return sl.SparseBatch([0, 3, 3, 4], [2, 0, 2, 1], torch.tensor([1.0, 2, 3, 4]), (3, 5))


def test_description(x):
    assert (len(x), x.nnz, x.shape, x.dtype, x.device.type) == (3, 4, (3, 5), torch.float32, "cpu")
    assert repr(x) == "SparseBatch(shape=(3, 5), nnz=4, dtype=torch.float32, device='cpu')"
    assert sl.as_batch(x) is x


def test_to(x):
    assert x.to("cpu", torch.float32) is x
    assert x.to(torch.float64).dtype == x.to(dtype=torch.float64).dtype == torch.float64
    assert x.to("meta").offsets.is_meta
    with pytest.raises(TypeError, match="real"):
        x.to(torch.complex64)


def test_coalesce_sorts_and_adds(real_device, x):
    coalesced = x.to(real_device).coalesce()
    assert coalesced.offsets.tolist() == [0, 2, 2, 3]
    assert coalesced.indices.tolist() == [0, 2, 1]
    assert coalesced.values.tolist() == [2, 4, 4]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16], ids=str)
def test_repeats_neither_overflow_nor_round_as_they_add_up(real_device, dtype):
    x = sl.SparseBatch([0, 512], [0] * 512, torch.ones(512, dtype=dtype), (1, 1)).to(real_device)
    assert x.to_dense().item() == x.coalesce().values.item() == 512


def test_gradients_pass_through_the_methods(real_device, x):
    x = x.to(real_device)

    def function(values):
        return x.with_values(values).coalesce().to_dense()

    assert torch.autograd.gradcheck(function, x.values.double().requires_grad_())


def test_with_values_needs_one_for_each_entry(x):
    with pytest.raises(ValueError, match="4 indices and 3 values"):
        x.with_values(torch.ones(3))


@pytest.mark.parametrize(
    "derive", [lambda x: x.with_values(x.values * 1), lambda x: x.to(torch.half)]
)
def test_new_values_do_not_follow_scipys_sorting(derive):
    source = sp.csr_array((np.array([1.0, 2, 3]), [2, 0, 1], [0, 3]), shape=(1, 3))
    x = derive(sl.as_batch(source))
    source.sort_indices()
    assert_equal(x.to_dense(), [[2, 3, 1]])


@pytest.mark.parametrize("shape", [(5,), (6, 5), (2, 3, 5)], ids=str)
def test_export_to_scipy_and_torch(real_device, shape):
    flat = batch_of([4] * int(np.prod(shape[:-1])), 5)
    x = sl.SparseBatch(flat.offsets, flat.indices, flat.values, shape).to(real_device)
    want = densified(x)
    exported = x.to_scipy()
    assert_equal(torch.from_numpy(exported.toarray()), want)
    exported.data[:] = 99
    assert_equal(x.to_torch(), want)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: pytree.tree_map(torch.clone, x),
    ],
)
def test_copies(real_device, x, duplicate):
    x = x.to(real_device)
    twin = duplicate(x)
    assert twin.device == real_device
    assert twin.values.data_ptr() != x.values.data_ptr()
    assert_equal(twin.to_dense(), densified(x))
