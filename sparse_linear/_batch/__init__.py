"""SparseBatch, the ways into it, and operations on it."""

from sparse_linear._batch.batch import SparseBatch

__all__ = ["SparseBatch"]
