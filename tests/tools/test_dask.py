"""SparseDataset over Dask arrays, such as AnnData's lazy `.X`."""

import pickle

import anndata
import dask.array as da
import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import assert_equal

import sparse_linear as sl

MATRIX = np.arange(1, 61, dtype=np.float32).reshape(12, 5) * (np.arange(60).reshape(12, 5) % 3 == 0)
ROWS = [[11, 0, 5, 5, 4, 3], [2], [], slice(None), slice(None, None, -5), 7, -1]


def chunked(kind, chunks=((4, 0, 5, 3), (5,))):
    return da.from_array(MATRIX, chunks=chunks).map_blocks(kind, dtype=MATRIX.dtype)


def check(array, is_sparse, matrix=MATRIX):
    dataset = sl.data.SparseDataset(array)
    for rows in ROWS:
        (x,) = dataset[rows]
        assert type(x) is (sl.SparseBatch if is_sparse else torch.Tensor)
        assert_equal(x.to_dense(), matrix[rows].copy())


@pytest.mark.parametrize("kind", [np.array, sp.csr_matrix, sp.csr_array, sp.csc_matrix])
@pytest.mark.parametrize("chunks", [((4, 0, 5, 3), (5,)), (5, 2), -1], ids=str)
def test_rows(kind, chunks):
    check(chunked(kind, chunks), is_sparse=kind is not np.array)


@pytest.mark.parametrize("shape", [(60,), (12, 5), (12, 1, 5)], ids=str)
def test_dense_arrays_of_any_rank(shape):
    check(da.from_array(MATRIX.reshape(shape), chunks=2), False, MATRIX.reshape(shape))


@pytest.mark.parametrize("kind", [np.array, sp.csr_matrix])
def test_a_lazy_anndata_and_its_view(tmp_path, kind):
    anndata.AnnData(kind(MATRIX)).write_h5ad(tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad") as file:
        lazy = anndata.AnnData(anndata.experimental.read_elem_lazy(file["X"], chunks=(5, 5)))
        check(lazy.X, kind is not np.array)
        check(lazy[:, [3, 0]].X, kind is not np.array, MATRIX[:, [3, 0]])


def test_only_the_chunks_that_hold_the_rows_are_computed():
    computed = []

    def record(chunk, block_id):
        computed.append(block_id[0])
        return sp.csr_matrix(chunk)

    array = da.from_array(MATRIX, chunks=(4, 5)).map_blocks(record, meta=sp.csr_matrix((0, 0)))
    dataset = sl.data.SparseDataset(array)
    assert computed == []
    dataset[[9, 5, 8]]
    assert computed == [1, 2]
    assert len(list(sl.data.SparseLoader(dataset, batch_size=3))) == 4
    assert computed == [1, 2, 0, 1, 2]


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_workers_and_pickles():
    dataset = sl.data.SparseDataset(chunked(sp.csr_matrix))
    dataset[[0, 11]]  # starts Dask's threads before the fork
    loader = sl.data.SparseLoader(dataset, batch_size=5, num_workers=1, timeout=60)
    assert_equal(sl.cat([x for (x,) in loader]).to_dense(), MATRIX)
    assert_equal(pickle.loads(pickle.dumps(dataset))[:][0].to_dense(), MATRIX)


def test_arrays_that_cannot_be_read_by_rows():
    array = da.from_array(MATRIX, chunks=(4, 5))
    for bad, message in [
        (chunked(sp.csc_matrix, (12, 2)), "chunked by columns.*as CSR"),
        (array[array[:, 0] > 0], "unknown size.*compute_chunk_sizes"),
        (array.map_blocks(lambda chunk: chunk[1:]), r"\(3, 5\).*compute_chunk_sizes"),
        (array.sum(), "single number"),
    ]:
        with pytest.raises(ValueError, match=message):
            sl.data.SparseDataset(bad)[0]
