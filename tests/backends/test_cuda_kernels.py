"""What the CUDA kernels promise beyond the shared suite, on the emulator and on any GPU."""

import math

import pytest
import torch
from support import (
    assert_equal,
    batch_of,
    check_every_operation,
    computed,
    expected,
    operands,
    shifted,
)

import sparse_linear as sl

# Rows that start, end and lie exactly on the edges of tiles of 128 entries.
EDGES = [128, 129, 127, 0, 256, 0, 0, 257, 1, 126, 1000, 129, 129]


@pytest.mark.parametrize("schedule", ["forward", "reversed", "1", "2"])
@pytest.mark.parametrize("width", [1, 6, 32, 128, 131])
def test_long_rows_and_hot_columns(cuda_device, monkeypatch, schedule, width):
    monkeypatch.setenv("EMULATOR_SCHEDULE", schedule)
    check_every_operation(batch_of(EDGES, 11), width, cuda_device)
    check_every_operation(batch_of([0] * 200 + [5000], 3), width, cuda_device)


@pytest.mark.parametrize("width", [1, 8, 160])
def test_same_bits_under_any_schedule_or_alignment(cuda_device, monkeypatch, width):
    x = batch_of(EDGES, 11)
    x, *dense = operands(x.with_values(torch.randn(x.nnz)), width, cuda_device, torch.randn)
    first = computed(x, *dense)
    for schedule in ("reversed", "3"):
        monkeypatch.setenv("EMULATOR_SCHEDULE", schedule)
        for got, want in zip(computed(x, *dense), first, strict=True):
            assert_equal(got, want)
    moved = computed(x, *map(shifted, dense))
    for name in ("out", "of_weight", "of_values"):
        assert_equal(getattr(moved, name), getattr(first, name))


@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("column", [-1, 5, 8 + 1, 50_000_000, 2**32 + 1])
@pytest.mark.parametrize("row", [0, 2])
def test_a_bad_column_spoils_only_its_own_row(cuda_device, row, column, sparse_grad):
    x, *dense = operands(batch_of([4, 2, 700], 5, index_type=torch.int64), 12, cuda_device)
    entry = int(x.offsets[row]) + 1
    x.values[entry] = 0
    want = expected(x, *dense)
    want.out[row] = want.of_values[entry] = math.nan
    x.indices[entry], x.values[entry] = column, 1
    for got, answer in zip(computed(x, *dense, sparse_grad=sparse_grad), want, strict=True):
        assert_equal(got, answer)


@pytest.mark.parametrize("sparse_grad", [False, True])
def test_every_column_bad(cuda_device, sparse_grad):
    x, *dense = operands(batch_of([300], 5), 4, cuda_device)
    x.indices.fill_(-1)
    got = computed(x, *dense, sparse_grad=sparse_grad)
    assert got.out.isnan().all()
    assert_equal(got.of_weight, torch.zeros(5, 4))


def test_a_bad_column_stays_out_of_a_differentiable_sparse_gradient(cuda_device):
    x = sl.SparseBatch([0, 2], [1, 2], [1.0, 1.0], (1, 5)).to(cuda_device)
    x.indices[1] = 50_000_000
    weight = torch.ones(5, 3, device=cuda_device, requires_grad=True)
    out = sl.addmm(None, x, weight, sparse_grad=True)
    upstream = torch.ones_like(out, requires_grad=True)
    (gradient,) = torch.autograd.grad(out, weight, upstream, create_graph=True)
    assert gradient._indices().tolist() == [[1]]


@pytest.mark.parametrize("seed", range(12))
def test_bad_offsets_stay_in_bounds(cuda_device, seed):
    """The sanitizers watch the bounds. The first row keeps its offsets, and so its result."""
    x, *dense = operands(batch_of([3, *EDGES], 11, index_type=torch.int64), 32, cuda_device)
    want = expected(x, *dense).out[0]
    torch.manual_seed(seed)
    x.offsets[2:] = torch.randint(-200, x.nnz + 200, (len(EDGES),))
    x.offsets[2 + seed] = (-1) ** seed * 2**40
    assert_equal(computed(x, *dense, sparse_grad=seed % 3 == 0).out[0], want)


def test_a_scipy_matrix_is_moved(cuda_device):
    x, weight, bias, upstream = operands(batch_of([4, 2], 5), 3, cuda_device)
    out = sl.addmm(bias, x.to_scipy().astype("float64"), weight)
    assert out.device == weight.device
    assert_equal(out, expected(x, weight, bias, upstream).out)


def test_a_batch_is_checked_when_built_and_before_it_moves(cuda_device):
    x = batch_of([4, 2], 5)
    x.indices[1] = 5
    with pytest.raises(IndexError, match="entry 1 has column 5"):
        x.to("meta" if cuda_device.type == "cpu" else cuda_device)
    with pytest.raises(IndexError, match="entry 1 has column 5"):
        sl.SparseBatch(*(t.to(cuda_device) for t in (x.offsets, x.indices, x.values)), x.shape)
