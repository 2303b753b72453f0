"""Results stay on their input's device, whatever PyTorch's default is."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import assert_equal, densified

import sparse_linear as sl

DENSE = torch.tensor([[2.0, 0, 1], [0, 3, 0]])
MATRIX, VECTOR, WEIGHT = sl.as_batch(DENSE), sl.as_batch(DENSE[0]), torch.ones(3, 3)


def gradient_of_coo():
    x = DENSE.to_sparse().requires_grad_()
    return torch.autograd.grad(sl.addmm(None, x, WEIGHT).sum(), x)[0]


CALLS = {
    "csr": MATRIX.to_torch,
    "coo": VECTOR.to_torch,
    "all of a vector": lambda: VECTOR[:],
    "selection": lambda: MATRIX[[1, 0]][:, [2, 1]][:, :1],
    "sum": lambda: MATRIX.sum(0),
    "conversion": lambda: sl.as_batch(sp.bsr_array(DENSE.numpy())),
    "constructor": lambda: sl.SparseBatch([0, 1], [2], [1.0], (1, 3)),
    "one_hot": lambda: sl.one_hot([1, None], 2),
    "multi_hot": lambda: sl.multi_hot([["a"], []], categories=["a"], values=[[2], []]),
    "cat": lambda: sl.normalize(sl.cat([MATRIX, np.ones((2, 1))], 1)),
    "dataset": lambda: sl.data.SparseDataset(MATRIX.to_scipy(), [1, 2])[[1]][0],
    "logits": lambda: sl.sampled_addmm(None, DENSE, WEIGHT, MATRIX),
    "gradient": gradient_of_coo,
}


@pytest.mark.parametrize("name", CALLS)
def test_the_default_device_is_not_used(name):
    want = CALLS[name]()
    with torch.device("meta"):
        got = CALLS[name]()
    assert got.device == want.device
    if isinstance(want, sl.SparseBatch):
        got, want = densified(got), densified(want)
    assert_equal(got, want.to_dense())
