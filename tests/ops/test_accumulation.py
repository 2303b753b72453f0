"""A COO gradient is added up in place, which nothing that was taken from it may show."""

import pytest
import torch
from support import assert_equal

import sparse_linear as sl


def add_ones(layer, *rows):
    x = sl.one_hot(rows, 12).to(layer.weight.device)
    layer(x).sum().backward()
    return x.to_dense().sum(0)[:, None].cpu()


@pytest.fixture
def layer(device):
    """Its gradient has the rows 0 to 3, and room for more."""
    layer = sl.SparseLinear(12, 1, False, device, sparse_grad=True)
    add_ones(layer, 0, 1, 2), add_ones(layer, 1, 3)
    return layer


def test_a_sum_that_nothing_shares_is_not_copied(layer):
    address = layer.weight.grad._values().data_ptr()
    add_ones(layer, 1, 7)
    assert layer.weight.grad._values().data_ptr() == address


KEPT = {
    "detach": torch.Tensor.detach,
    "data": lambda gradient: gradient.data,
    "values": torch.Tensor._values,
    "a slice of the values": lambda gradient: gradient._values()[1:],
}


@pytest.mark.parametrize("keep", KEPT)
def test_what_was_kept_stays_as_it_was(layer, keep):
    kept, total = KEPT[keep](layer.weight.grad), layer.weight.grad.to_dense().cpu()
    before = kept.to_dense().clone()
    total += add_ones(layer, 1, 7)
    assert_equal(kept, before)
    assert_equal(layer.weight.grad, total)


REBUILT = {
    "without the first row": lambda ids, values: (ids[:, 1:], values[1:]),
    "without the last rows": lambda ids, values: (ids[:, :2], values[:2]),
    "every other row": lambda ids, values: (ids[:, ::2], values[::2]),
    "with other ids": lambda ids, values: (ids[:, 2:] + 0, values[:2]),
    "with repeated ids": lambda ids, values: (ids // 2, values),
    "with no rows": lambda ids, values: (ids[:, :0], values[:0]),
}


@pytest.mark.parametrize("change", REBUILT)
def test_a_gradient_rebuilt_from_its_parts_goes_on_adding_up(layer, change):
    weight = layer.weight
    parts = REBUILT[change](weight.grad._indices(), weight.grad._values())
    weight.grad = torch.sparse_coo_tensor(*parts, weight.shape, check_invariants=True).detach()
    del parts
    total = weight.grad.to_dense().cpu()
    for rows in ((0, 3, 7), (1, 2, 3, 8)):
        total += add_ones(layer, *rows)
    assert_equal(weight.grad, total)


def test_ids_that_are_part_of_a_larger_tensor_are_not_written_past(layer):
    weight, ids = layer.weight, torch.arange(12, device=layer.weight.device)
    parts = ids[None, :4], weight.grad._values()
    weight.grad = torch.sparse_coo_tensor(*parts, weight.shape, check_invariants=True).detach()
    del parts
    add_ones(layer, 9)
    assert_equal(ids, torch.arange(12))
