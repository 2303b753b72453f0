"""How a batch is divided among the ranks that hold a weight, and how their answers are joined.

Parcels are rows for each rank to multiply, one rank's after another's, with `indices` into that
rank's part of the weight. What is sent, and what is answered, are flat tensors.
"""

import torch
from torch import Tensor

from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._core.coordinates import offsets_of_lengths, row_of_each_entry
from sparse_linear._core.kernels import kernels_for
from sparse_linear.distributed._dtensor import part_sizes


class ByFeatures:
    """An entry goes to the rank that has its feature. A rank gets no row that it has none of."""

    def __init__(self, x: SparseBatch, width: int, ranks: int) -> None:
        self._count, self.widths = len(x.offsets) - 1, [width] * ranks
        most = max(part_sizes(x.shape[-1], ranks)[0], 1)
        indices = x.indices.int()
        owners, self._order = (indices // most).sort(stable=True)
        self.indices = indices.index_select(0, self._order) - owners * most
        rows = row_of_each_entry(x.offsets, x.nnz).index_select(0, self._order)
        stride = max(self._count, 1)
        pieces, lengths = (owners.long() * stride + rows).unique_consecutive(return_counts=True)
        self.lengths, self._rows = lengths.int(), pieces % stride
        counts = [owner.bincount(minlength=ranks) for owner in (pieces // stride, owners)]
        self.row_counts, self.entry_counts = torch.stack(counts).tolist()

    def values_to_send(self, values: Tensor) -> Tensor:
        return values.index_select(0, self._order)

    def output_from(self, answers: Tensor) -> Tensor:
        """A product too, which adds a row's pieces in the order of the ranks."""
        pieces = len(self._rows)
        offsets = offsets_of_lengths(self._rows.bincount(minlength=self._count))
        order, shape = self._rows.argsort(stable=True), torch.Size((self._count, pieces))
        choice = trusted_batch(offsets, order, answers.new_ones(pieces), shape)
        sums = answers.view(pieces, self.widths[0])
        return kernels_for(sums).forward(choice, sums, None, 1.0, 0.0)

    def upstream_to_send(self, upstream: Tensor) -> Tensor:
        return upstream.index_select(0, self._rows).flatten()

    def values_gradient_from(self, answers: Tensor) -> Tensor:
        return torch.empty_like(answers).index_copy_(0, self._order, answers)


class ByOutputs:
    """Every rank gets the whole batch, and computes a slice of each output."""

    def __init__(self, x: SparseBatch, width: int, ranks: int) -> None:
        self._count, self._ranks = len(x.offsets) - 1, ranks
        self.lengths = x.offsets.diff().int().repeat(ranks)
        self.indices = x.indices.int().repeat(ranks)
        self.row_counts, self.entry_counts = [self._count] * ranks, [x.nnz] * ranks
        self.widths = part_sizes(width, ranks)

    def values_to_send(self, values: Tensor) -> Tensor:
        return values.repeat(self._ranks)

    def output_from(self, answers: Tensor) -> Tensor:
        slices = answers.split([self._count * width for width in self.widths])
        pairs = zip(slices, self.widths, strict=True)
        return torch.cat([part.view(self._count, width) for part, width in pairs], 1)

    def upstream_to_send(self, upstream: Tensor) -> Tensor:
        return torch.cat([part.flatten() for part in upstream.split(self.widths, 1)])

    def values_gradient_from(self, answers: Tensor) -> Tensor:
        return answers.view(self._ranks, self.entry_counts[0]).sum(0)


Parcels = ByFeatures | ByOutputs
