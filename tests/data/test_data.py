"""SparseDataset and SparseLoader, in memory and on disk."""

import multiprocessing
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from support import assert_equal, run_python
from torch.utils import data

import sparse_linear as sl
from sparse_linear.data import SparseDataset, SparseLoader, collate

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

X = sp.random_array((23, 40), density=0.2, format="csr", dtype=np.float32, rng=0)
DENSE, ROWS = torch.from_numpy(X.toarray()), np.arange(23)


def rows_seen(loader):
    """Checks that each batch's rows are those that its labels name."""
    seen = []
    for batch in loader:
        x, rows = batch
        assert type(batch) is tuple
        assert_equal(x.to_dense(), DENSE[rows])
        seen += rows.tolist()
    return seen


def mapped(folder, **arrays):
    for name, array in arrays.items():
        np.save(folder / name, array)
    return [np.load(folder / f"{name}.npy", mmap_mode="r") for name in arrays]


def backed(folder, matrix):
    import anndata

    anndata.AnnData(matrix).write_h5ad(folder / "cells.h5ad")
    return anndata.read_h5ad(folder / "cells.h5ad", backed="r").X


@pytest.mark.parametrize(
    "x",
    [
        X,
        sp.csr_matrix(X),
        X.tocsc(),
        sl.as_batch(X),
        DENSE.to_sparse(),
        DENSE.to_sparse_csr(),
        pd.DataFrame(DENSE.numpy()).astype(pd.SparseDtype("float32", 0)),
    ],
    ids=lambda x: type(x).__name__,
)
def test_kinds_of_matrix(x):
    dataset = SparseDataset(x, ROWS)
    assert isinstance(dataset[5][0], sl.SparseBatch)
    assert_equal(dataset[-1][0].to_dense(), DENSE[-1])
    assert rows_seen(SparseLoader(dataset, 5)) == list(ROWS)
    assert rows_seen([dataset[3:5], dataset[ROWS == 7]]) == [3, 4, 7]


def test_dense_arrays_go_by_position():
    index = [7, 1, 4]
    frame = pd.DataFrame({"a": [1, 2, 3], "b": pd.array([0.5, None, 1.5]), "c": True}, index=index)
    series = pd.Series([70, 30, 70], index=index, dtype="category")
    dataset = SparseDataset(frame, frame["a"], series, [4, 5, 6], torch.eye(3))
    want = ([2, np.nan, 1], 2, 30, 5, [0, 1, 0])
    for got, answer in zip(dataset[1], want, strict=True):
        assert_equal(got, answer)


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ((X, ROWS, ROWS[1:]), ValueError, "argument 2 has 22 rows, but argument 0 has 23"),
        ((X, ["a"] * 23), TypeError, "argument 1 must be real numbers"),
        ((X, 1), ValueError, "argument 1 must have rows"),
        ((X.astype(complex),), TypeError, "complex"),
        ((), ValueError, "at least one"),
    ],
)
def test_bad_arrays(arrays, error, message):
    with pytest.raises(error, match=message):
        SparseDataset(*arrays)


def test_a_bad_column_is_reported_when_its_row_is_taken():
    x = X.copy()
    x.indices[-1] = 40
    with pytest.raises(IndexError, match="has column 40"):
        list(SparseLoader(SparseDataset(x), 5))


def test_shuffling_follows_the_seed():
    def epochs(**options):
        torch.manual_seed(len(options))
        loader = SparseLoader(SparseDataset(X, ROWS), 5, shuffle=True, **options)
        return rows_seen(loader), rows_seen(loader)

    for seeded in (dict, lambda: {"generator": torch.Generator().manual_seed(3)}):
        first, second = epochs(**seeded())
        assert (first, second) == epochs(**seeded())
        assert first != second
        assert sorted(first) == sorted(second) == list(ROWS)


def test_drop_last_samplers_and_subsets():
    dataset = SparseDataset(X, ROWS)
    loader = SparseLoader(dataset, 5, drop_last=True)
    assert (len(loader), rows_seen(loader)) == (4, list(range(20)))
    sampler = data.DistributedSampler(dataset, num_replicas=2, rank=1)
    assert rows_seen(SparseLoader(dataset, 5, sampler=sampler)) == list(sampler)
    sampler = data.WeightedRandomSampler((ROWS == 7).astype(float), 9)
    assert rows_seen(SparseLoader(dataset, 5, sampler=sampler)) == [7] * 9
    assert rows_seen(SparseLoader(dataset, batch_sampler=[[3, 1], [2]])) == [3, 1, 2]
    for part in data.random_split(dataset, [0.7, 0.3]):
        assert rows_seen(SparseLoader(part, 5)) == part.indices


def test_stock_loaders_and_other_datasets():
    dataset = SparseDataset(X, ROWS)
    assert rows_seen(data.DataLoader(dataset, 5, collate_fn=collate)) == list(ROWS)
    assert rows_seen(map(tuple, data.DataLoader(dataset, 5))) == list(ROWS)
    assert rows_seen(SparseLoader(dataset + dataset, 5)) == list(ROWS) * 2


def test_no_python_runs_for_each_row():
    def calls(rows):
        loader = SparseLoader(
            SparseDataset(sp.eye_array(rows), np.arange(rows)), rows, shuffle=True
        )
        events = []
        sys.setprofile(lambda *event: events.append(event[1]))
        try:
            list(loader)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(10) >= calls(5000) - 100


@pytest.mark.parametrize("has_file", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "start", sorted({*multiprocessing.get_all_start_methods()} - {"forkserver"})
)
def test_workers(start, tmp_path, has_file):
    parts = mapped(tmp_path, data=X.data, indices=X.indices, offsets=X.indptr)
    matrices = [X, sl.as_batch(X.copy()), sp.csr_array(tuple(parts), X.shape)]
    matrices += [backed(tmp_path, X)] if has_file else []
    dataset = SparseDataset(*matrices, *mapped(tmp_path, rows=ROWS))
    loader = SparseLoader(
        dataset, 5, True, num_workers=1, multiprocessing_context=start, timeout=120
    )
    batches = list(loader)
    for number in range(len(matrices)):
        assert sorted(rows_seen((batch[number], batch[-1]) for batch in batches)) == list(ROWS)


@pytest.mark.slow
def test_backed_anndata(tmp_path):
    for name, matrix in {"sparse": X, "dense": X.toarray()}.items():
        (tmp_path / name).mkdir()
        dataset = SparseDataset(backed(tmp_path / name, matrix), ROWS)
        assert rows_seen([dataset[[9, 2, 9]]]) == [9, 2, 9]
    with pytest.raises(ValueError, match="stored by columns"):
        SparseDataset(backed(tmp_path, X.tocsc()))


def test_a_mapped_matrix_past_two_to_the_31_entries_is_neither_read_nor_copied(tmp_path):
    nnz = 2**31 + 8
    x = sp.csr_array((3, 9), dtype=np.int8)
    x.indices = np.memmap(tmp_path / "indices", np.int64, "w+", shape=nnz)  # holes take no disk
    x.data = np.memmap(tmp_path / "data", np.int8, "w+", shape=nnz)
    x.indptr = np.array([0, 1, nnz - 2, nnz])
    x.indices[-2:], x.data[-2:] = [8, 3], [5, 7]
    sent = pickle.dumps(SparseDataset(x))
    assert len(sent) < 3000
    dataset = pickle.loads(sent)
    assert_equal(dataset[2][0].to_dense(), [0, 0, 0, 7, 0, 0, 0, 0, 5])
    with pytest.raises(ValueError, match="stored entries; the limit"):
        dataset[1]


def test_importing_the_package_imports_nothing_optional():
    code = "import sys, sparse_linear; print(*sys.modules)"
    optional = {"pandas", "anndata", "h5py", "sklearn", "lightning", "onnx", "onnxscript", "flwr"}
    assert not optional & set(run_python("-c", code).stdout.split())


class Doubled(sl.data.SparseDataset):
    def __getitem__(self, row):
        assert type(row) is int
        x, label = super().__getitem__(row)
        return {"x": x.with_values(x.values * 2), "label": int(label) + row}


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: torch.utils.data.Subset(d, range(3))])
@pytest.mark.parametrize("loader", [sl.data.SparseLoader, torch.utils.data.DataLoader])
def test_a_subclass_is_asked_for_one_sample_at_a_time(loader, wrap):
    (batch,) = loader(wrap(Doubled(sp.eye_array(3, format="csr"), np.ones(3))), batch_size=3)
    assert_equal(batch["x"].to_dense(), 2 * torch.eye(3))
    assert batch["label"].tolist() == [1, 2, 3]
