"""A Dataset and a DataLoader whose batches stay sparse."""

from sparse_linear.data._dataset import SparseDataset, collate
from sparse_linear.data._loader import SparseLoader

__all__ = ["SparseDataset", "SparseLoader", "collate"]
