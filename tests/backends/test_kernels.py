"""Every kernel, element by element, on every back end and instruction set."""

import math

import pytest
import torch
from support import (
    DTYPES,
    assert_equal,
    batch_of,
    check_every_operation,
    computed,
    expected,
    integers,
    operands,
    shifted,
)

import sparse_linear as sl
from sparse_linear._core.kernels import kernels_for

HALVES = [torch.float16, torch.bfloat16]

SHAPES = {
    "one long row": lambda **types: batch_of([0, 3, 9000, 1], 500, **types),
    "one hot column": lambda **types: batch_of(
        [4] * 1500, 300, columns=torch.randint(300, (6000,)) * (torch.rand(6000) < 0.2), **types
    ),
    "many short rows": lambda **types: batch_of([1, 0, 2] * 1200, 90, **types),
    "many features": lambda **types: batch_of([700] * 16, 40_000, **types),
    "dense rows": lambda **types: batch_of([900] * 24, 4400, **types),
    "scattered columns": lambda **types: batch_of([3, 1], 60_000, **types),
    "no entries": lambda **types: batch_of([0, 0, 0], 7, **types),
    "no rows": lambda **types: batch_of([], 7, **types),
    "no features": lambda **types: batch_of([0, 0], 0, **types),
}


@pytest.mark.parametrize(
    "widths", [range(140), pytest.param(range(140, 1026), marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_width(kernel_device, dtype, widths):
    x = batch_of([3, 0, 11, 1], 6, dtype=dtype)
    for width in widths:
        check_every_operation(x, width, kernel_device)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("width", "dtype", "index_type", "threads"),
    [
        (1, torch.float32, torch.int32, 2),
        (1, torch.bfloat16, torch.int64, 3),
        (3, torch.float64, torch.int64, 1),
        (10, torch.float32, torch.int64, 3),
        (24, torch.float16, torch.int32, 2),
        (64, torch.float32, torch.int32, 1),
        (133, torch.float32, torch.int32, 2),
        (290, torch.float32, torch.int64, 2),
    ],
    ids=str,
)
def test_shapes_of_batch(kernel_device, shape, width, dtype, index_type, threads):
    torch.set_num_threads(threads)
    check_every_operation(SHAPES[shape](dtype=dtype, index_type=index_type), width, kernel_device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_wide_weight_that_overflows_the_cache(kernel_device, dtype):
    check_every_operation(batch_of([0, 1, 12, 13, 50], 1500, dtype=dtype), 1300, kernel_device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_output_that_bypasses_the_cache(instruction_set, dtype):
    x = batch_of([1, 0, 3, 6] * (8000 // dtype.itemsize), 40, dtype=dtype)  # over 32 MB of output
    x, weight, bias, _ = operands(x, 1056, "cpu")
    assert_equal(sl.addmm(bias, x, weight), x.to_dense().float() @ weight.float() + bias.float())


def test_sorted_dense_rows(kernel_device):
    check_every_operation(batch_of([300] * 130, 2300).coalesce(), 128, kernel_device)


@pytest.mark.parametrize("width", [1, 5, 40])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scales(kernel_device, dtype, width):
    x = batch_of([5, 0, 9], 11, dtype=dtype)
    check_every_operation(x, width, kernel_device, alpha=-0.5, beta=2)


@pytest.mark.parametrize("width", [1, 7, 130])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_real_numbers_are_within_the_rounding_bound(kernel_device, dtype, width):
    x = batch_of([40, 1, 0, 300], 50)
    x = x.with_values(torch.randn(x.nnz, dtype=dtype))
    x, *dense = operands(x, width, kernel_device, torch.randn)
    magnitudes = expected(x.with_values(x.values.abs()), *(t.abs() for t in dense))
    summing, storing = torch.finfo(torch.promote_types(dtype, torch.float32)), torch.finfo(dtype)
    for got, want, size in zip(computed(x, *dense), expected(x, *dense), magnitudes, strict=True):
        rounding = storing.eps * (want.abs() + storing.tiny) / 2
        assert ((got.cpu() - want).abs() <= rounding + math.sqrt(300) * summing.eps * size).all()


@pytest.mark.parametrize("width", [1, 8, 67])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_three_thousand_ones_are_rounded_once(kernel_device, dtype, width):
    def ones(*shape):
        return torch.ones(shape, dtype=dtype, device=kernel_device)

    row = sl.as_batch(ones(1, 3000))
    assert_equal(sl.addmm(None, row, ones(3000, width)), torch.full((1, width), 3000.0))
    for sparse_grad in (False, True):
        column = sl.as_batch(ones(3000, 1))
        got = computed(
            column, ones(1, width), ones(width), ones(3000, width), sparse_grad=sparse_grad
        )
        assert_equal(got.of_weight, torch.full((1, width), 3000.0))
        assert_equal(got.of_bias, torch.full((width,), 3000.0))
    wide = computed(sl.as_batch(ones(1, 1)), ones(1, 3000), ones(3000), ones(1, 3000))
    assert_equal(wide.of_values, [3000.0])


@pytest.mark.parametrize("scale", [1.0, 0.3, 1.5, 300.0])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_sixteen_bit_number_converts_as_in_pytorch(kernel_device, dtype, scale):
    weight = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, -1)
    value = torch.tensor([[scale]], dtype=dtype)
    got = sl.addmm(None, sl.as_batch(value).to(kernel_device), weight.to(kernel_device))
    assert_equal(got, value.float() * weight.float())


@pytest.mark.parametrize("width", [1, 3, 16, 100])
def test_only_stored_entries_are_multiplied(kernel_device, width):
    x = sl.SparseBatch([0, 2, 2, 3], [0, 2, 4], [1.0, 2.0, 0.0], (3, 5)).to(torch.float32)
    x, weight, bias, upstream = operands(x, width, kernel_device)
    want = expected(x, weight, bias, upstream)
    weight[1], weight[3], upstream[1] = math.nan, math.inf, math.nan
    got = computed(x, weight, bias, upstream)
    assert_equal(got.out, want.out)
    assert_equal(got.of_weight, want.of_weight)
    assert_equal(got.of_values, want.of_values)

    weight[4] = math.nan  # a stored zero is multiplied
    assert sl.addmm(bias, x, weight).isnan().all(1).tolist() == [False, False, True]


@pytest.mark.parametrize("width", [7, 9, 17, 33, 70, 300])
def test_an_infinite_term_of_a_dot_product_is_added_once(kernel_device, width):
    x = sl.one_hot(range(width), width).to(kernel_device)
    ones, infinite = torch.ones(width, width), torch.eye(width).fill_diagonal_(math.inf)
    for pair in ((ones, infinite), (infinite, ones)):
        upstream, weight = (part.to(kernel_device) for part in pair)
        got = kernels_for(weight).values_gradient(x, upstream, weight, 1.0)
        assert_equal(got, torch.full((width,), math.inf))


@pytest.mark.parametrize("width", [1, 4, 8, 32])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tensors_need_no_alignment(kernel_device, dtype, width):
    x, *dense = operands(batch_of([5, 40, 2], 9, dtype=dtype), width, kernel_device)
    x = sl.SparseBatch(shifted(x.offsets), shifted(x.indices), shifted(x.values), x.shape)
    for got, want in zip(computed(x, *map(shifted, dense)), expected(x, *dense), strict=True):
        assert_equal(got, want)


@pytest.mark.parametrize("features", [70_000, 5_000_000, 2**31 - 1])
def test_sparse_gradient_costs_nothing_per_feature(kernel_device, features):
    columns = torch.cat([torch.randint(features, (60,)), torch.tensor([0, features - 1] * 2)])
    x = batch_of([16] * 4, features, columns=columns).to(kernel_device)
    upstream = integers(4, 3, device=kernel_device)
    (touched,), rows = kernels_for(upstream).sparse_weight_gradient(x, upstream, 1.0)
    distinct, slots = columns.unique(return_inverse=True)
    compact = sl.SparseBatch(x.offsets.cpu(), slots, x.values.cpu(), (4, len(distinct)))
    assert_equal(touched, distinct)
    assert_equal(rows, compact.to_dense().T @ upstream.cpu())


@pytest.mark.parametrize("shape", ["one long row", "one hot column", "many features", "dense rows"])
@pytest.mark.parametrize("width", [1, 10, 70])
def test_same_bits_at_every_thread_count(instruction_set, shape, width):
    x = SHAPES[shape]()
    arguments = operands(x.with_values(torch.randn(x.nnz)), width, "cpu", torch.randn)
    for sparse_grad in (False, True):
        runs = []
        for threads in (1, 2, 2, 5):
            torch.set_num_threads(threads)
            runs.append(computed(*arguments, sparse_grad=sparse_grad))
        for run in runs[1:]:
            for got, first in zip(run, runs[0], strict=True):
                assert_equal(got, first.to_dense())


def test_a_reused_gradient_buffer_starts_from_zero(device):
    for _ in range(3):
        check_every_operation(batch_of([50] * 4, 9000), 16, device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("skew", [0, 6])
def test_sorted_rows_give_the_sparse_gradient_of_unsorted_ones(instruction_set, dtype, skew):
    """Narrow sums take one strategy where threads can split each row, and another where not."""
    chance = 0.3 * torch.linspace(1, 0.02, 1001) ** skew
    dense = torch.randn(230, 1001) * (torch.rand(230, 1001) < chance)
    x = sl.as_batch(dense.index_fill(0, torch.tensor([0, 7]), 0).to(dtype))
    rows = (x.offsets[-1] - x.offsets).flip(0)
    backwards = sl.SparseBatch(rows, x.indices.flip(0), x.values.flip(0), x.shape)[::-1]
    for width in (1, 2, 3, 5, 8, 9, 16):
        upstream, gradients = torch.randn(230, width).to(dtype), []
        for batch, threads in ((backwards, 2), (x, 1), (x, 2), (x, 5)):
            torch.set_num_threads(threads)
            gradients.append(kernels_for(upstream).sparse_weight_gradient(batch, upstream, 0.3))
            torch.testing.assert_close(gradients[-1], gradients[0], rtol=0, atol=0)
