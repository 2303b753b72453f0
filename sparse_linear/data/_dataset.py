"""SparseDataset, and joining its samples into batches."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch.utils.data import Dataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map  # until it is public

from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.gather import row_numbers
from sparse_linear._batch.operations import cat
from sparse_linear.data._sources import source_of

Sample: TypeAlias = tuple[Any, ...]


class SparseDataset(Dataset[Sample]):
    """`TensorDataset` for any mix of sparse matrices, tensors, NumPy arrays and pandas objects.

    Rows are matched by position. An int gives a tuple with one row of each array; a slice, an index
    array or a mask gives a tuple of batches. Sparse arrays give SparseBatches, the rest tensors.
    A categorical column must have integer categories, and gives their values.
    A CSR matrix is not copied, and may be memory-mapped or AnnData's backed `.X`.
    The `__getitem__` of a subclass is called once for each sample.

    Args:
        arrays: the inputs, labels and anything else, all with equally many rows.

    Example:
        >>> dataset = sl.data.SparseDataset(sl.one_hot([4, 0, 2], 5), torch.tensor([1, 0, 1]))
        >>> x, labels = dataset[:2]
        >>> x.shape, labels
        (torch.Size([2, 5]), tensor([1, 0]))
    """

    def __init__(self, *arrays: Any) -> None:
        if not arrays:
            raise ValueError("SparseDataset needs at least one array")
        self._sources = [source_of(array, f"argument {i}") for i, array in enumerate(arrays)]
        for number, source in enumerate(self._sources):
            if source.shape[0] != len(self):
                raise ValueError(
                    f"argument {number} has {source.shape[0]} rows, but argument 0 has "
                    f"{len(self)}. Every array needs one row for each sample."
                )

    def __len__(self) -> int:
        return self._sources[0].shape[0]

    def __getitem__(self, key: Any) -> Sample:
        rows = row_numbers(key, len(self)).cpu()
        if rows.dim() > 1:
            raise IndexError(f"rows must be a vector, but have shape {tuple(rows.shape)}")
        if rows.dim() == 0:
            return tuple(source.take(rows[None])[0] for source in self._sources)
        return tuple(source.take(rows) for source in self._sources)

    def __getitems__(self, rows: Sequence[int]) -> Sequence[Sample]:
        if type(self).__getitem__ is not SparseDataset.__getitem__:  # it expects one sample
            return [self[operator.index(row)] for row in rows]
        return _Samples(self, rows)


class _Samples(Sequence[Sample]):
    """What DataLoader hands to a collate function. `collate` fetches it whole."""

    def __init__(self, dataset: SparseDataset, rows: Sequence[int]) -> None:
        self.dataset, self.rows = dataset, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Any) -> Any:
        rows = self.rows[key]
        return _Samples(self.dataset, rows) if isinstance(key, slice) else self.dataset[rows]


def collate(samples: Sequence[Any]) -> Any:
    """A `collate_fn` that stacks SparseBatches too, and gathers a SparseDataset's rows at once.

    Args:
        samples: what a DataLoader has fetched for one batch.

    Example:
        >>> dataset = sl.data.SparseDataset(sl.one_hot([4, 0, 2], 5))
        >>> loader = torch.utils.data.DataLoader(dataset, 2, collate_fn=sl.data.collate)
        >>> [len(x) for (x,) in loader]
        [2, 1]
    """
    if isinstance(samples, _Samples):
        return samples.dataset[samples.rows]
    batch = default_collate(list(samples))
    return tuple(batch) if type(samples[0]) is tuple else batch


def _stack(samples: Sequence[SparseBatch], **_: object) -> SparseBatch:
    return cat(
        trusted_batch(x.offsets, x.indices, x.values, torch.Size((1, *x.shape))) for x in samples
    )


default_collate_fn_map[SparseBatch] = _stack
