"""Each mistake gets an error that says what came, what was expected and the way out."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import batch_of, integers

import sparse_linear as sl

BAD_COLUMNS = [-1, 5, 50_000_000, 2**32 + 1]
BAD_OFFSETS = {
    "never decrease": [0, 3, 2, 4],
    "start at 0": [1, 2, 3, 4],
    "end at the number of stored entries": [0, 1, 2, 3],
    "stored entries, 4, but end at 4294967300": [0, 1, 2, 2**32 + 4],
}


def scipy_compressed(kind, offsets, indices, shape):
    x = kind(shape, dtype=np.float32)
    x.indptr, x.indices = np.array(offsets), np.array(indices)
    x.data = np.ones((len(indices), 1, 1) if kind is sp.bsr_array else len(indices), np.float32)
    return x


def scipy_coo(offsets, indices):
    x = sp.coo_array((np.ones(4), ([0, 1, 2, 2], [0] * 4)), shape=(3, 5))
    x.coords = (x.row, np.array(indices))
    return x


def torch_compressed(layout, offsets, indices, shape):
    values = torch.ones((4, 1, 1) if layout in (torch.sparse_bsr, torch.sparse_bsc) else 4)
    return torch.sparse_compressed_tensor(
        offsets, indices, values, shape, layout=layout, check_invariants=False
    )


COMPRESSED = {
    "batch": lambda *parts: sl.SparseBatch(*parts, torch.ones(4), (3, 5)),
    "scipy csr": lambda *parts: scipy_compressed(sp.csr_array, *parts, (3, 5)),
    "scipy csc": lambda *parts: scipy_compressed(sp.csc_array, *parts, (5, 3)),
    "scipy bsr": lambda *parts: scipy_compressed(sp.bsr_array, *parts, (3, 5)),
    "torch csr": lambda *parts: torch_compressed(torch.sparse_csr, *parts, (3, 5)),
    "torch csc": lambda *parts: torch_compressed(torch.sparse_csc, *parts, (5, 3)),
    "torch bsr": lambda *parts: torch_compressed(torch.sparse_bsr, *parts, (3, 5)),
    "torch bsc": lambda *parts: torch_compressed(torch.sparse_bsc, *parts, (5, 3)),
}
FORMATS = COMPRESSED | {
    "scipy coo": scipy_coo,
    "torch coo": lambda _, indices: torch.sparse_coo_tensor(
        [[0, 1, 2, 2], indices], torch.ones(4), (3, 5), check_invariants=False
    ),
}


def multiply(build, *parts):
    x = build(*parts)
    return sl.SparseLinear(x.shape[1], 2)(x)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("column", BAD_COLUMNS)
def test_index_out_of_range(name, column):
    with pytest.raises(IndexError, match=rf"entry 2 has \w+ {column}, but there are 5"):
        multiply(FORMATS[name], [0, 1, 2, 4], [0, 1, column, 3])


@pytest.mark.parametrize("name", COMPRESSED)
@pytest.mark.parametrize("message", BAD_OFFSETS)
def test_bad_offsets(name, message):
    with pytest.raises(ValueError, match=message):
        multiply(COMPRESSED[name], BAD_OFFSETS[message], [0, 1, 2, 3])


@pytest.mark.parametrize("column", BAD_COLUMNS)
@pytest.mark.parametrize("width", [1, 4, 40])
@pytest.mark.parametrize("needs", ["weight", "sparse weight", "values"])
def test_column_altered_after_validation(instruction_set, needs, width, column):
    x = batch_of([12, 0, 9], 5, index_type=torch.int64)
    weight = integers(5, width).requires_grad_("weight" in needs)
    x.values.requires_grad_(needs == "values")
    out = sl.addmm(None, x, weight, sparse_grad="sparse" in needs)
    x.indices.numpy()[7] = column  # unseen by autograd
    with pytest.raises(IndexError, match=f"entry 7 has column {column}"):
        out.sum().backward()
    with pytest.raises(IndexError, match=f"entry 7 has column {column}"), torch.no_grad():
        sl.addmm(None, x, weight)


@pytest.mark.parametrize("message", BAD_OFFSETS)
def test_offsets_altered_after_validation(instruction_set, message):
    x = batch_of([1, 1, 2], 5, index_type=torch.int64)
    layer = sl.SparseLinear(5, 3)
    out = layer(x)
    x.offsets.numpy()[:] = BAD_OFFSETS[message]
    for use in (out.sum().backward, lambda: layer(x), x.to_dense, x.to_scipy, x.coalesce):
        with pytest.raises(ValueError, match=message):
            use()


def test_bad_column_in_a_threaded_blocked_product(instruction_set):
    x = batch_of([900] * 24, 4400).coalesce()
    x.indices[-5] = 4400
    with pytest.raises(IndexError, match="column 4400"):
        sl.addmm(None, x, torch.ones(4400, 128))


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        (([0, 2], [0, 1], [1.0], (1, 3)), ValueError, "2 indices and 1 values"),
        (([0, 2], [0, 1], [1.0, 1.0], (2, 3)), ValueError, "2 rows need 3 offsets"),
        (([], [], [], (0, 3)), ValueError, "0 rows need 1 offsets"),
        (([0, 1], [0.5], [1.0], (1, 3)), TypeError, "indices must be integers"),
        (([0, 1], [True], [1.0], (1, 3)), TypeError, "indices must be integers"),
        (([0, 1], [0], [1j], (1, 3)), TypeError, "real, integer or boolean"),
        (([0, 1], [0], torch.tensor([1j]), (1, 3)), TypeError, "real, integer or boolean"),
        (([0, 1], [0], ["a"], (1, 3)), TypeError, "real, integer or boolean"),
        (([0, 1], [[0]], [1.0], (1, 3)), ValueError, "one dimension"),
        (([0, 1], [0], [1.0], ()), ValueError, "shape must be"),
        (([0, 1], [0], [1.0], (1, -3)), ValueError, "none negative"),
        (([0, 1], [0], [1.0], (1, 3.0)), TypeError, "shape must be integers"),
        (([0, 1], [0], torch.ones(1, device="meta"), (1, 3)), ValueError, "on meta but"),
        (([0, 1], [0], [1.0], (1, 2**31)), ValueError, "2,147,483,648 features; the limit"),
        (([0, 1], [0], [1.0], (2**16, 2**15, 3)), ValueError, "2,147,483,648 rows; the limit"),
    ],
)
def test_bad_parts(parts, error, message):
    with pytest.raises(error, match=message):
        sl.SparseBatch(*parts)


@pytest.mark.parametrize("repeat", [np.broadcast_to, lambda x, n: torch.tensor(x).expand(n)])
def test_too_many_entries_are_refused_before_any_copy(repeat):
    with pytest.raises(ValueError, match="stored entries; the limit"):
        sl.SparseBatch([0, 2**40], repeat(0, 2**40), repeat(1.0, 2**40), (1, 3))


X, WEIGHT = batch_of([1, 2], 3), torch.ones(3, 4)
COMPLEX = torch.eye(3, dtype=torch.complex64)


@pytest.mark.parametrize("grad_enabled", [False, True])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((None, X, torch.ones(5, 4)), ValueError, "has 3 features .* expects 5"),
        ((None, X, torch.ones(2, 4)), ValueError, "looks transposed.*x.T"),
        ((None, X, torch.ones(4, 3)), ValueError, "pass weight.T"),
        ((None, torch.ones(2, 5), WEIGHT), ValueError, "has 5 features .* expects 3"),
        ((None, torch.tensor(1.0), WEIGHT), ValueError, "has no features"),
        ((None, X, torch.ones(3)), ValueError, r"must be \(in_features, out_features\)"),
        ((None, X, WEIGHT.long()), TypeError, "weight must be float32"),
        ((None, X, WEIGHT.to_sparse()), TypeError, "weight must be a dense tensor"),
        ((None, X, WEIGHT.to_sparse_csr()), TypeError, "weight must be a dense tensor"),
        ((None, WEIGHT, X), TypeError, "The order is"),
        ((None, X, WEIGHT.to("meta")), ValueError, "input is on cpu but the weight is on meta"),
        ((None, X.to("meta"), WEIGHT), ValueError, "input is on meta but the weight is on cpu"),
        ((torch.ones(4, device="meta"), X, WEIGHT), ValueError, "bias is on meta"),
        ((torch.ones(4).double(), X, WEIGHT), TypeError, "bias is torch.float64"),
        ((torch.ones(3), X, WEIGHT), ValueError, "does not broadcast"),
        ((torch.ones(1, 2, 4), X, WEIGHT), ValueError, "does not broadcast"),
        ((1.0, X, WEIGHT), TypeError, "bias must be a dense tensor"),
        ((None, np.ones((2, 3)), WEIGHT), TypeError, "ndarray.*torch.as_tensor"),
        ((None, COMPLEX, WEIGHT), TypeError, "complex64"),
        ((None, COMPLEX.to_sparse(), WEIGHT), TypeError, "complex64"),
        ((None, COMPLEX.to_sparse_csr(), WEIGHT), TypeError, "complex64"),
        ((None, sp.csr_array(COMPLEX.numpy()), WEIGHT), TypeError, "complex64"),
        ((None, torch.eye(3).to_sparse(1), WEIGHT), TypeError, "every dimension must be sparse"),
    ],
)
def test_bad_arguments(arguments, error, message, grad_enabled):
    with pytest.raises(error, match=message), torch.set_grad_enabled(grad_enabled):
        sl.addmm(*arguments)


def test_scales_must_be_numbers():
    with pytest.raises(TypeError, match="alpha must be a real number"):
        sl.addmm(None, X, WEIGHT, alpha=1j)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"in_features": 2**31}, ValueError, "the limit is 2,147,483,647"),
        ({"in_features": -1}, ValueError, "in_features must not be negative"),
        ({"out_features": 2.0}, TypeError, "out_features must be an integer"),
        ({"dtype": torch.complex64}, TypeError, "dtype must be"),
    ],
)
def test_bad_layers(arguments, error, message):
    with pytest.raises(error, match=message):
        sl.SparseLinear(**{"in_features": 3, "out_features": 2} | arguments)
