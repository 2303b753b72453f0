"""one_hot, multi_hot and from_embedding."""

import numpy as np
import pytest
import torch
from support import assert_equal, densified
from torch import nn

import sparse_linear as sl
from sparse_linear._batch.memory import is_borrowed

ONE_HOT = [[0, 0, 1], [0, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    "ids",
    [
        [2, -1, 0],
        torch.tensor([2, -1, 0], dtype=torch.int8),
        np.array([0, -1, 2], dtype=np.int32)[::-1],
    ],
    ids=lambda ids: type(ids).__name__,
)
def test_one_hot(ids):
    x = sl.one_hot(ids, 3)
    assert (x.nnz, x.dtype) == (2, torch.float32)
    assert_equal(densified(x), ONE_HOT)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (2, 0, 3)], ids=str)
def test_shapes(device, shape):
    ids = torch.randint(5, shape, device=device)
    want = torch.eye(5)[ids.cpu()]
    assert_equal(densified(sl.one_hot(ids, 5)), want)
    assert_equal(densified(sl.multi_hot(ids[..., None].expand(*shape, 2), 5)), 2 * want)


@pytest.mark.parametrize(
    "ids",
    [
        [[2, 0, 2], [], [1]],
        [np.array([2, 0, 2]), (), {1}],
        ((2, np.int8(0), 2), range(0), {1, -1}),
        [np.array([2, 0, 2]), np.array([]), np.array([1])],
        [np.array([2, 0, 2], np.uint8), np.array([-1]), np.array([1])],
        [torch.tensor([2, 0, 2]), torch.tensor([]), torch.tensor([1])],
        np.array([[2, 0, 2], [-1, -1, -1], [-1, 1, -1]]),
        np.array([[2, 0, 2], [], [1]], dtype=object),
    ],
    ids=lambda ids: type(ids).__name__,
)
def test_multi_hot(ids):
    assert_equal(densified(sl.multi_hot(ids, 3)), [[1, 0, 2], [0, 0, 0], [0, 1, 0]])


@pytest.mark.parametrize("ignore_index", [-1, 2])
@pytest.mark.parametrize("form", [np.int32, np.int64, torch.tensor, list])
def test_the_batch_has_its_own_memory(form, ignore_index):
    ids, values = form([[2, 0], [1, 2]]), torch.ones(2, 2)
    x = sl.multi_hot(ids, 3, values=values, ignore_index=ignore_index)
    ids[0][1] = values[0, 1] = 2
    assert_equal(densified(x), [[1, 0, ignore_index != 2], [0, 1, ignore_index != 2]])
    assert x.indices.dtype == x.offsets.dtype == torch.int64
    assert not any(map(is_borrowed, (x.offsets, x.indices, x.values)))
    assert not (isinstance(ids, torch.Tensor) and is_borrowed(ids))


def test_multi_hot_values(device):
    ragged = sl.multi_hot([[[1], []], [[0, 0], [-1]]], 2, values=[[[3], []], [[1, 4], [9]]])
    assert_equal(densified(ragged), [[[0, 3], [0, 0]], [[5, 0], [0, 0]]])
    values = torch.ones(1, 3, device=device, requires_grad=True)
    x = sl.multi_hot(torch.tensor([[1, -1, 0]], device=device), 2, values=values)
    sl.addmm(None, x, torch.tensor([[5.0], [7.0]], device=device)).backward()
    assert_equal(values.grad, [[7, 0, 5]])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sl.one_hot([[0, 1], [3, 0]], 3), IndexError, r"id 3 at position \[1, 0\]"),
        (lambda: sl.one_hot([-1], 3, ignore_index=0), IndexError, r"id -1 at position \[0\]"),
        (lambda: sl.multi_hot([[0], [], [1, -2]], 3), IndexError, r"id -2 at position \[2, 1\]"),
        (lambda: sl.one_hot(np.array([2**64 - 1], np.uint64), 3), IndexError, "2\\^63"),
        (lambda: sl.one_hot([2.0, 1.0], 3), TypeError, "Cast them"),
        (lambda: sl.one_hot(torch.eye(3), 3), TypeError, "one-hot already"),
        (lambda: sl.one_hot([1], 2**31), ValueError, "the limit"),
        (lambda: sl.one_hot([2, 1.5], 3), TypeError, "Cast them"),
        (lambda: sl.one_hot(np.int32([1, -2]), 2**31 - 1), IndexError, "id -2 at"),
        (lambda: sl.one_hot(np.int32([-1]), 3, ignore_index=2**32 - 1), IndexError, "id -1 at"),
        (lambda: sl.one_hot([0] * 2**18 + [3], 3), IndexError, r"position \[262144\]"),
        (lambda: sl.multi_hot([[1], [2, 2.0]], 3), TypeError, "Cast them"),
        (lambda: sl.multi_hot([np.array([1]), np.array([2.0])], 3), TypeError, "Cast them"),
        (lambda: sl.multi_hot([[True], [False]], 3), TypeError, "are torch.bool"),
        (lambda: sl.multi_hot([[1], [2, "1"]], 3), TypeError, "real numbers"),
        (lambda: sl.one_hot([1]), TypeError, "give num_classes, or else categories"),
        (lambda: sl.one_hot([1], 3, unknown="drop"), ValueError, "'error' or 'ignore'"),
        (lambda: sl.multi_hot([[1], [2**70]], 3), TypeError, "real numbers"),
        (lambda: sl.multi_hot([[2**63]], 3), IndexError, "2\\^63"),
        (lambda: sl.multi_hot([[1], [2**32]], 3), IndexError, r"id 4294967296 at position \[1, 0"),
        (lambda: sl.multi_hot([[[1], [2]], [[1]]], 3), ValueError, "only the innermost"),
        (lambda: sl.multi_hot(1, 3), TypeError, "expected bags"),
        (lambda: sl.multi_hot([[1], 2], 3), ValueError, "as deep"),
        (lambda: sl.multi_hot([[1], [1, 2]], 3, values=[[1, 1], [1]]), ValueError, "shaped like"),
    ],
)
def test_bad_ids(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("width", [4, 9])
def test_from_embedding_equals_the_embedding(device, width):
    table = nn.Embedding(9, width, padding_idx=0, device=device)
    layer = sl.SparseLinear.from_embedding(table.weight, sparse_grad=True)
    ids = torch.tensor([[3, 8, 3], [1, 0, 0]], device=device)
    got, want = layer(sl.one_hot(ids, 9, ignore_index=0)), table(ids)
    (got.square() + got + want.square() + want).sum().backward()
    assert_equal(got, want)
    torch.testing.assert_close(layer.weight.grad.to_dense(), table.weight.grad)
    assert layer.bias is None
    assert layer.weight.data_ptr() != table.weight.data_ptr()
    sl.SparseLinear(9, width, bias=False).load_state_dict(layer.state_dict())


def test_from_other_tables():
    bag, ids = nn.EmbeddingBag(9, 4, mode="sum"), torch.tensor([[3, 8, 3]])
    for table in (bag, bag.weight.detach()):
        layer = sl.SparseLinear.from_embedding(table)
        torch.testing.assert_close(layer(sl.multi_hot(ids, 9)), bag(ids))
        assert layer.weight.requires_grad
    with pytest.raises(ValueError, match="padding_idx=1"):
        sl.SparseLinear.from_embedding(nn.Embedding(3, 2, padding_idx=1))
    with pytest.raises(ValueError, match="max_norm"):
        sl.SparseLinear.from_embedding(nn.Embedding(3, 2, max_norm=1))
    with pytest.raises(TypeError, match="Linear"):
        sl.SparseLinear.from_embedding(nn.Linear(3, 2))
