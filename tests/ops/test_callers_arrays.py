"""A gradient is that of the input as the forward pass saw it, in the order that it was stored."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import COMPILER_WARNINGS, assert_equal, batch_of, integers
from torch.utils._pytree import tree_map_only

import sparse_linear as sl

SHAPE = (2, 3)
DENSE = torch.tensor([[2.0, 0, 1], [0, 3, 0]])


def of_scipy(offsets, indices, values):
    return sp.csr_array((values, indices, offsets), SHAPE)


def of_torch(*arrays):
    return torch.sparse_csr_tensor(*map(torch.as_tensor, arrays), SHAPE, check_invariants=False)


def numpy_arrays():
    return np.int32([0, 2, 3]), np.int32([2, 0, 1]), np.float32([1, 2, 3])


def tensors():
    return [*map(torch.tensor, numpy_arrays())]


def change(offsets, indices, values):
    offsets[1], indices[0] = 1, 1
    values *= 2


INPUTS = {
    "scipy": (numpy_arrays, of_scipy),
    "batch of scipy": (numpy_arrays, lambda *arrays: sl.as_batch(of_scipy(*arrays))),
    "batch of numpy": (numpy_arrays, lambda *arrays: sl.SparseBatch(*arrays, SHAPE)),
    "mapped batch": (
        numpy_arrays,
        lambda *arrays: tree_map_only(
            torch.Tensor, torch.Tensor.cpu, sl.as_batch(of_scipy(*arrays))
        ),
    ),
    "torch": (tensors, of_torch),
    "cast torch": (tensors, lambda *arrays: sl.as_batch(of_torch(*arrays)).to(torch.float64)),
}


def loss_of(name, x, weight, sparse_grad=False):
    if name == "addmm":
        return sl.addmm(None, x, weight, sparse_grad=sparse_grad).square().sum()
    logits = sl.sampled_addmm(None, DENSE[:, :2], weight, x, sparse_grad=sparse_grad)
    return logits.values.square().sum()


def check_gradient(loss, arrays, x):
    weight = (integers(3, 2) + 5).requires_grad_()
    (want,) = torch.autograd.grad(loss(sl.as_batch(DENSE), weight), weight)
    got = loss(x, weight)
    change(*arrays)
    assert_equal(torch.autograd.grad(got, weight)[0], want.to_dense())


@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("name", ["addmm", "sampled_addmm"])
@pytest.mark.parametrize("kind", INPUTS)
def test_the_arrays_may_change_before_backward(kind, name, sparse_grad):
    make, build = INPUTS[kind]
    arrays = make()
    check_gradient(lambda x, w: loss_of(name, x, w, sparse_grad), arrays, build(*arrays))


@COMPILER_WARNINGS
@pytest.mark.slow
@pytest.mark.parametrize("name", ["addmm", "sampled_addmm"])
def test_they_may_change_after_a_compiled_forward(name):
    def loss(x, weight):
        return loss_of(name, x.with_values(x.values), weight)

    arrays, compiled = numpy_arrays(), torch.compile(loss, fullgraph=True, backend="aot_eager")
    check_gradient(compiled, arrays, sl.as_batch(of_scipy(*arrays)))


def test_they_may_change_after_a_transform():
    arrays, weight = numpy_arrays(), integers(3, 2)
    x = sl.as_batch(of_scipy(*arrays))
    _, pull_back = torch.func.vjp(lambda w: sl.addmm(None, x, w), weight)
    change(*arrays)
    assert_equal(pull_back(torch.eye(2))[0], DENSE.T)


@pytest.mark.parametrize("negatives", [None, 2])
def test_sparse_targets_may_change_before_backward(negatives):
    head, gradients = sl.SampledLinear(3, 3), []
    for is_changed in (False, True):
        torch.manual_seed(0)
        arrays = numpy_arrays()
        loss = head.cross_entropy(DENSE, of_scipy(*arrays), negatives=negatives)
        if is_changed:
            change(*arrays)
        gradients += torch.autograd.grad(loss, head.weight)
    assert_equal(gradients[1], gradients[0].to_dense())


def test_an_array_on_the_right_may_change_before_backward():
    x, right = sl.as_batch(DENSE), np.float32([1, 10, 100])
    x.values.requires_grad_()
    out = x @ right
    right *= 2
    out.sum().backward()
    assert_equal(x.values.grad, [1, 100, 10])


def test_pytorchs_own_tensors_are_not_copied():
    x, saved = batch_of([2, 3], 4), []
    x = sl.SparseBatch(x.offsets, x.indices, x.values.share_memory_(), x.shape)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), print):
        sl.SparseLinear(4, 2)(x)
    assert {x.indices.data_ptr(), x.values.data_ptr()} <= {*saved}


def compressed(layout, indices, values, stack=()):
    offsets, indices = (torch.tensor(part).repeat(*stack, 1) for part in ([0, 3, 3, 5], indices))
    return torch.sparse_compressed_tensor(
        offsets, indices, values, (*stack, 3, 3), layout=layout, check_invariants=False
    )


@pytest.mark.parametrize(
    ("layout", "stack", "uses"),
    [
        (torch.sparse_csr, (), 1),
        (torch.sparse_csr, (), 2),
        (torch.sparse_csr, (2,), 1),
        (torch.sparse_csc, (), 1),
    ],
    ids=str,
)
def test_unsorted_values_get_their_own_gradients(layout, stack, uses):
    lines, indices = [0, 0, 0, 2, 2], [2, 0, 1, 1, 0]
    slopes = torch.arange(1.0, 10).view(3, 3)
    want = slopes[lines, indices] if layout == torch.sparse_csr else slopes[indices, lines]
    values = torch.ones(*stack, 5, requires_grad=True)
    x = compressed(layout, indices, values, stack)
    outputs = [sl.addmm(None, x, torch.eye(3)) for _ in range(uses)]
    (sum(outputs) * slopes).sum().backward()
    assert_equal(values.grad, uses * want.expand(*stack, 5))


@pytest.mark.parametrize(
    "make",
    [
        lambda values: compressed(torch.sparse_csr, [0, 2, 2, 0, 1], values),
        lambda values: compressed(torch.sparse_csr, [2, 0, 1, 0, 1], values).double(),
        lambda values: compressed(torch.sparse_bsr, [2, 0, 1, 0, 1], values.view(5, 1, 1)),
    ],
)
def test_an_order_that_pytorch_would_lose_is_refused(make):
    x, weight = make(torch.ones(5, requires_grad=True)), torch.ones(3, 1)
    with pytest.raises(ValueError, match=r"unsorted or repeated.*sl\.SparseBatch"):
        sl.addmm(None, x, weight)
    with torch.no_grad():
        assert_equal(sl.addmm(None, x, weight), [[3], [0], [2]])
