"""On a GPU, the entries after a batch's last row count for nothing, whatever they hold."""

import math
import pickle

import pytest
import torch
from support import Results, assert_equal, batch_of, computed, densified, expected, operands

import sparse_linear as sl
from sparse_linear._core import kernels
from sparse_linear._gpu.kernels import GpuReference


def roomy(x, device, spare=300):
    """With the worst that an earlier batch or a caller could leave there."""
    fixed = x.to(device).with_capacity(x.nnz + spare)
    fixed.indices[x.nnz :] = torch.randint(-1, x.shape[-1] + 1, (spare,))
    fixed.values[x.nnz :] = math.nan
    return fixed


@pytest.mark.parametrize("is_reference", [False, True])
@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("lengths", [[3, 0, 2], [5, 400], [400, 0], [0, 0]])
def test_products_and_gradients(gpu, monkeypatch, lengths, sparse_grad, is_reference):
    if is_reference:
        monkeypatch.setitem(kernels.by_device, gpu.device, GpuReference())
    x, weight, *others = operands(batch_of(lengths, 600), 8, gpu.device)
    want = expected(x, weight, *others)
    want = want._replace(of_values=torch.nn.functional.pad(want.of_values, (0, 300)))
    is_untouched = torch.ones(600, dtype=torch.bool).index_fill(0, x.indices.cpu().long(), False)
    weight[is_untouched] = math.nan

    got = computed(roomy(x, gpu.device), weight, *others, sparse_grad=sparse_grad)
    for name, result, answer in zip(Results._fields, got, want, strict=True):
        assert_equal(result, answer, name)
    if sparse_grad:
        assert_equal(got.of_weight._indices()[0], x.indices.unique())


def test_a_gradient_that_is_differentiated_again(gpu):
    x, weight, _, upstream = operands(batch_of([3, 2], 600), 2, gpu.device)
    out = sl.addmm(None, roomy(x, gpu.device), weight.requires_grad_(), sparse_grad=True)
    (gradient,) = torch.autograd.grad(out, weight, upstream.requires_grad_(), create_graph=True)
    assert_equal(gradient._indices()[0], x.indices.unique())
    assert_equal(gradient, densified(x).T @ upstream.cpu().double())


OPERATIONS = {
    "to_dense": lambda x: x,
    "coalesce": lambda x: x.coalesce(),
    "to_scipy": lambda x: sl.as_batch(x.to_scipy()),
    "to_torch": lambda x: sl.as_batch(x.to_torch()),
    "to the host": lambda x: x.to("cpu"),
    "cast": lambda x: x.to(torch.float64),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "rows": lambda x: x[[2, 0]],
    "normalize": lambda x: sl.normalize(x, math.inf),
    "dropout": lambda x: sl.dropout(x, training=False),
    "cat of rows": lambda x: sl.cat([x, x.with_values(x.values * 2), x]),
    "cat of features": lambda x: sl.cat([x, x], dim=1),
    "less room": lambda x: x.with_capacity(9),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(gpu, name):
    x = batch_of([3, 0, 6], 7)
    got, want = (OPERATIONS[name](each) for each in (roomy(x, gpu.device), x.to(gpu.device)))
    assert_equal(got.to_dense(), want.to_dense())


def test_the_buffers_stay_where_they_are_with_zeros_to_spare(gpu):
    fixed = batch_of([5, 5], 7).to(gpu.device).with_capacity(10)
    parts = (fixed.offsets, fixed.indices, fixed.values)
    fixed.copy_(small := batch_of([1, 2], 7))
    assert all(
        a is b for a, b in zip(parts, (fixed.offsets, fixed.indices, fixed.values), strict=True)
    )
    assert_equal(fixed.values, [*small.values.tolist(), *[0] * 7])
