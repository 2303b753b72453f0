from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, SequentialSampler

from sparse_linear.data._dataset import collate


class SparseLoader(DataLoader[Any]):
    """A DataLoader that fetches each batch of a SparseDataset with one gather for each array.

    It takes the arguments of `torch.utils.data.DataLoader`, and yields a tuple with a batch of each
    array.

    Example:
        >>> dataset = sl.data.SparseDataset(sl.one_hot([4, 0, 2], 5), torch.tensor([1, 0, 1]))
        >>> for x, labels in sl.data.SparseLoader(dataset, batch_size=2):
        ...     print(x.shape, labels)
        torch.Size([2, 5]) tensor([1, 0])
        torch.Size([1, 5]) tensor([1])
    """

    def __init__(
        self, dataset: Dataset[Any], batch_size: int | None = 1, *args: Any, **kwargs: Any
    ) -> None:
        gives_collate = len(args) > 4 or kwargs.get("collate_fn") is not None
        if batch_size is not None and not gives_collate:
            kwargs["collate_fn"] = collate
        super().__init__(dataset, batch_size, *args, **kwargs)

    @property
    def _index_sampler(self) -> Any:
        batches = super()._index_sampler
        if type(batches) is not BatchSampler or not _takes_each_row_once(batches.sampler):
            return batches
        return _ArrayBatches(batches.sampler, batches.batch_size, batches.drop_last)


def _takes_each_row_once(sampler: Any) -> bool:
    if type(sampler) is RandomSampler:
        return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    return type(sampler) is SequentialSampler


class _ArrayBatches(BatchSampler):
    """Slices one array of row numbers, where BatchSampler would count through them in Python."""

    def __iter__(self) -> Iterator[NDArray[np.int64]]:  # type: ignore[override]
        sampler: Any = self.sampler
        if type(sampler) is RandomSampler:
            order = torch.randperm(len(sampler), generator=sampler.generator, device="cpu").numpy()
        else:
            order = np.arange(len(sampler))
        for start in range(0, len(self) * self.batch_size, self.batch_size):
            yield order[start : start + self.batch_size]
