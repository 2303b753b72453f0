"""A batch of fixed capacity, which takes one batch after another."""

import pytest
import torch
from support import assert_equal, batch_of, densified

import sparse_linear as sl


def test_each_batch_replaces_the_last(device):
    first, layer = batch_of([4, 2], 9), sl.SparseLinear(9, 3, device=device)
    fixed = first.to(device).with_capacity(10)
    assert_equal(fixed.to_dense(), densified(first))
    address = fixed.values.untyped_storage().data_ptr()
    for lengths, dtype in (([0, 10], torch.float64), ([0, 0], torch.int8), ([1, 1], torch.float32)):
        batch = batch_of(lengths, 9, index_type=torch.int64, dtype=dtype)
        assert fixed.copy_(batch) is fixed
        assert_equal(fixed.to_dense(), densified(batch))
        torch.testing.assert_close(layer(fixed), layer(batch.to(device)))
    assert fixed.values.untyped_storage().data_ptr() == address


def test_neither_the_source_nor_what_was_derived_is_overwritten(device):
    source = batch_of([4, 2], 9).to(device)
    fixed, want = source.with_capacity(8), densified(source)
    kept = [source, fixed.to(torch.float64), fixed.with_values(fixed.values), sl.dropout(fixed, 0)]
    fixed.copy_(batch_of([1, 7], 9))
    for batch in kept:
        assert_equal(batch.to_dense(), want)


def test_a_copy_between_forward_and_backward_is_noticed(device):
    fixed = batch_of([4, 2], 9).to(device).with_capacity(8)
    out = sl.SparseLinear(9, 3, device=device)(fixed)
    fixed.copy_(batch_of([1, 7], 9))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def spoiled():
    x = batch_of([1, 1], 9, dtype=torch.int32)
    x.indices[1] = 9
    return x


@pytest.mark.parametrize(
    ("source", "error", "match"),
    [
        (lambda: batch_of([5, 4], 9), ValueError, "9 stored entries, but there is room for only 8"),
        (lambda: batch_of([1], 9), ValueError, r"\(1, 9\), but this one is fixed at \(2, 9\)"),
        (lambda: batch_of([1, 1], 8), ValueError, "fixed at"),
        (lambda: batch_of([1, 1], 9), TypeError, "float32, which torch.int32 cannot hold"),
        (lambda: batch_of([1, 1], 9).to_scipy(), TypeError, "Use sl.as_batch"),
        (spoiled, IndexError, "column 9"),
    ],
)
def test_a_refused_batch_changes_nothing(source, error, match):
    first = batch_of([4, 2], 9, dtype=torch.int32)
    fixed = first.with_capacity(8)
    with pytest.raises(error, match=match):
        fixed.copy_(source())
    assert_equal(fixed.to_dense(), densified(first))


def test_values_that_need_a_gradient_are_refused():
    x = batch_of([4, 2], 9)
    with pytest.raises(ValueError, match="need a gradient"):
        x.with_values(x.values.clone().requires_grad_()).with_capacity(8)


def test_an_ordinary_batch_cannot_be_overwritten():
    with pytest.raises(TypeError, match="with_capacity"):
        batch_of([1], 9).copy_(batch_of([1], 9))


@pytest.mark.parametrize(
    ("entries", "error", "match"),
    [
        (5, ValueError, "room for only 5"),
        (-1, ValueError, "not be negative"),
        (2**31, ValueError, "the limit is"),
        (8.0, TypeError, "must be an int"),
    ],
)
def test_a_bad_capacity(entries, error, match):
    with pytest.raises(error, match=match):
        batch_of([4, 2], 9).with_capacity(entries)
