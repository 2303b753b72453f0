"""A Dataset and a DataLoader whose batches stay sparse."""

from sparse_linear._core.names import publish
from sparse_linear.data import _loader, _shared_array, _sources
from sparse_linear.data._dataset import SparseDataset, collate
from sparse_linear.data._loader import SparseLoader

__all__ = ["SparseDataset", "SparseLoader", "collate"]

publish(
    __name__,
    *(_loader._ArrayBatches, _shared_array.SharedArray, _sources.BatchRows, _sources.ChunkedRows),
    *(_sources.CsrRows, _sources.DenseRows, _sources.StoredRows),
)
