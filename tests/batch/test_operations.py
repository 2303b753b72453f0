"""Selecting rows, cat, dropout and normalize equal the dense operations, gradients included."""

import math

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import DTYPES, assert_equal, batch_of, densified, integers
from torch.autograd import gradcheck, gradgradcheck

import sparse_linear as sl
from sparse_linear._batch.memory import is_borrowed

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
        assert x[form].device == device
        assert_equal(densified(x[form]), want)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.float64], ids=str)
def test_rows_of_any_type(real_device, dtype):
    x = shaped(4, 5, dtype=dtype, index_type=torch.int64).to(real_device)
    assert x[[3, 1]].dtype == dtype
    assert_equal(densified(x[[3, 1]]), densified(x)[[3, 1]])


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (4, IndexError, "no row 4 in 4"),
        ([0, -5], IndexError, "no row -5"),
        ([True], IndexError, "mask for 4 rows"),
        ([0.5], TypeError, "integers or a mask"),
        (None, TypeError, "rows are chosen by"),
    ],
)
def test_bad_rows(key, error, message):
    with pytest.raises(error, match=message):
        shaped(4, 5)[key]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("offset", [-1, 1, 2**40])
def test_rows_of_altered_offsets(real_device, offset, requires_grad):
    x = batch_of([2, 2], 5, index_type=torch.int64).to(real_device)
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


def ones(count, dtype=torch.float32):
    return sl.one_hot(torch.zeros(count, dtype=torch.int64), 1).to(dtype)


def seeded_dropout(x, p=0.3, seed=0):
    torch.manual_seed(seed)
    return sl.dropout(x, p).values


@pytest.mark.parametrize("p", [0, 1e-4, 0.3, 0.999, 1])
def test_dropout_drops_each_entry_on_its_own(p):
    x = ones(1_000_001)
    first, second = seeded_dropout(x, p) == 0, sl.dropout(x, p).values == 0
    together = [first[0:-1:2] & first[1::2], first[1::2] & first[2::2], first & second]
    for events, chance in [(first, p), *((both, p * p) for both in together)]:
        deviation = math.sqrt(chance * (1 - chance) / len(events))
        assert abs(events.double().mean() - chance) <= 5 * deviation


def test_dropout_depends_only_on_the_seed():
    x = ones(300_001)
    want = seeded_dropout(x)
    assert not torch.equal(seeded_dropout(x, seed=1), want)
    assert_equal(seeded_dropout(x.to_scipy()), want)
    assert_equal(seeded_dropout(x.with_values(torch.nn.Parameter(x.values))), want)
    assert_equal(seeded_dropout(x[:7]), want[:7])
    for dtype in DTYPES:
        assert_equal(seeded_dropout(x.to(dtype)), ((want != 0).double() * (1 / 0.7)).to(dtype))
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        assert_equal(seeded_dropout(x), want)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("p", [-0.1, 1.1])
def test_bad_dropout(p, training):
    with pytest.raises(ValueError, match="between 0 and 1"):
        sl.dropout(ones(3), p, training)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # forward AD uses it
def test_dropout_under_func():
    x = ones(200)
    want, stack = seeded_dropout(x), x.values.expand(2, -1)

    def function(values):
        return seeded_dropout(x.with_values(values))

    assert_equal(torch.func.grad(lambda values: function(values).sum())(x.values), want)
    assert_equal(torch.func.jvp(function, (x.values,), (x.values,))[1], want)
    assert_equal(torch.vmap(function, randomness="same")(stack), want.expand(2, -1))
    assert not torch.equal(*torch.vmap(function, randomness="different")(stack))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(function)(stack)


@pytest.mark.slow
def test_operations_under_compile():
    drop = torch.compile(lambda x: sl.dropout(x).values, backend="aot_eager", fullgraph=True)
    assert set(drop(ones(200)).tolist()) == {0, 2}
    assert not torch.equal(drop(ones(200)), drop(ones(200)))

    def function(ids):
        return sl.normalize(sl.multi_hot(ids, 5), 1).to_dense()

    for ids in (torch.tensor([[3, 1, 3, -1]]), [[3, 1, 3], []]):
        torch.testing.assert_close(torch.compile(function, backend="eager")(ids), function(ids))


@pytest.mark.parametrize("columns", [[0, 1, 2], [2, 0, 1], [2, 0, 2]], ids=str)
@pytest.mark.parametrize("operation", [sl.dropout, sl.normalize])
def test_the_source_is_left_alone_and_scipys_arrays_are_not_shared(operation, columns):
    source = sp.csr_array((np.array([1.0, 2, 3]), columns, [0, 3]), shape=(1, 3))
    own = sl.as_batch(source)[:]
    results = [operation(source), operation(own)]
    for x in (sl.as_batch(source), own):
        assert (x.indices.tolist(), x.values.tolist()) == (columns, [1, 2, 3])
    for x in (own, *results):
        assert not any(map(is_borrowed, (x.offsets, x.indices, x.values)))


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, math.inf])
@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_normalize(device, p, scale):
    values = torch.tensor([1.0, 2, -4, 0, 5, -5], device=device)
    x = sl.SparseBatch([0, 3, 3, 4, 6], [2, 2, 0, 1, 1, 1], [1] * 6, (4, 3)).to(device)
    want = torch.nn.functional.normalize(densified(x.with_values(values)), p, dim=-1)
    got = sl.normalize(x.with_values(values.requires_grad_() * scale), p)
    torch.testing.assert_close(densified(got).float(), want.float())
    assert torch.autograd.grad(got.values.sum(), values)[0].isfinite().all()


def check_normalized(x, p, tolerance):
    """Against SciPy in float64, with and without gradients, whose paths differ."""
    want = x.to(torch.float64).to_scipy()
    want.sum_duplicates()
    for row in np.split(want.data, want.indptr[1:-1]):
        if row.any():
            row /= np.abs(row).max()
            row /= np.linalg.norm(row, p)
    for requires_grad in (False, True):
        got = sl.normalize(x.with_values(x.values.detach().requires_grad_(requires_grad)), p)
        assert (got.dtype, got.shape) == (x.dtype, x.shape)
        assert got.offsets.tolist() == want.indptr.tolist()
        assert got.indices.tolist() == want.indices.tolist()
        np.testing.assert_allclose(got.values.detach().double().cpu(), want.data, rtol=tolerance)


@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
@pytest.mark.parametrize("features", [3, 300_000])
@pytest.mark.parametrize("spread", [0, 1])
def test_normalize_keeps_its_digits_on_a_long_row(real_device, p, features, spread):
    x = batch_of([300_000], features, columns=torch.arange(300_000) % features)
    check_normalized(x.with_values(0.1 + spread * torch.rand(x.nnz)).to(real_device), p, 2e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("p", [0.5, 1, 2, 3, math.inf])
@pytest.mark.parametrize("columns", [[0, 1, 2], [2, 0, 1], [0, 1, 1]], ids=str)
def test_normalize_rows_at_both_ends_of_the_range(device, dtype, p, columns):
    info = torch.finfo(dtype)
    largest = info.max / 8 if dtype == torch.float64 else info.max / 4  # float64 cannot widen
    scales = torch.tensor([largest, 1, info.tiny, 0, info.tiny * info.eps], dtype=torch.float64)
    values = torch.outer(scales, scales.new_tensor([-1, 2, 3])).flatten().to(dtype)
    x = batch_of([0, 3, 3, 0, 0, 3, 3, 3, 0], 3, columns=torch.tensor(columns * 5))
    check_normalized(x.with_values(values).to(device), p, 4 * info.eps)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    "lengths", [[], [0], [1], [0, 900, 0, 1] * 200, [5, 140_000, 0, 5]], ids=len
)
def test_normalize_any_rows(real_device, lengths, index_type):
    x = batch_of(lengths, 200_000, index_type=index_type).to(real_device)
    check_normalized(x, 1, 2e-6)
    check_normalized(x.coalesce(), 2, 2e-6)


def test_normalize_with_too_many_bits_for_one_sort_key():
    x = batch_of([0] * 2**16 + [2**16], 2**31 - 1)
    assert_equal(sl.normalize(x).indices, x.coalesce().indices)


@pytest.mark.parametrize("p", [1, 2, math.inf])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_normalize_keeps_a_bad_value_in_its_row(p, bad):
    values = sl.normalize(sp.csr_array([[bad, 1], [0, 2]]), p).values
    assert values[0].isnan()
    assert values[2] == 1


def test_normalize_checks_an_altered_batch(real_device):
    x = batch_of([2, 2], 5).to(real_device)
    x.offsets[1] = 9
    with pytest.raises(ValueError, match="never decrease"):
        sl.normalize(x)


@pytest.mark.parametrize("p", [1, 2, math.inf])
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # forward AD uses it
def test_normalize_has_forward_and_second_derivatives(p):
    x, values = batch_of([3, 0, 4], 9).coalesce(), torch.randn(7, dtype=torch.float64)
    values = values[: x.nnz].requires_grad_()

    def function(values):
        return sl.normalize(x.with_values(values), p).values

    assert gradcheck(function, values, check_forward_ad=True)
    assert gradgradcheck(function, values)
    torch.testing.assert_close(torch.vmap(function)(values[None])[0], function(values))


def test_normalize_counts():
    assert_equal(densified(sl.normalize(sp.csr_array([[1, 3]]), 1)), [[0.25, 0.75]])


@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_gradients_reach_the_values(real_device, p):
    x = batch_of([3, 0, 4], 3).to(real_device)

    def function(values, dense):
        torch.manual_seed(0)
        joined = sl.cat([x.with_values(values), dense], 1)
        kept = sl.dropout(sl.normalize(joined[[2, 0, 2]], p), 0.2)
        return sl.cat([kept, joined]).to_dense()

    dense = torch.tensor([[0.3], [0.0], [0.7]], dtype=torch.float64)
    leaves = (torch.randn(7, dtype=torch.float64), dense)
    assert gradcheck(function, tuple(leaf.to(real_device).requires_grad_() for leaf in leaves))
