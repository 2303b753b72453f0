"""A lazy Adam or Adagrad step as an expert would write it in stock PyTorch, for the CPU.

It gathers the rows that a batch touches, trains them as a small dense layer with a fused optimizer,
and puts them back. It pays for neither autograd nor torch.optim's wrappers.
"""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

BETAS = (0.9, 0.999)
MOST_FEATURES_TO_SCAN_AN_ENTRY = 16


class Compactor:
    """Renumbers a batch's distinct columns from zero, without a sort."""

    def __init__(self, features: int) -> None:
        self.is_present = np.zeros(features, bool)
        self.place = np.zeros(features, np.int32)

    def __call__(self, x: sp.csr_array) -> tuple[Tensor, sp.csr_array]:
        columns = x.indices.astype(np.intp, copy=False)  # or NumPy would convert them at each use
        distinct = self._distinct(columns)
        self.place[distinct] = np.arange(len(distinct), dtype=np.int32)
        parts = (x.data, self.place.take(columns), x.indptr.astype(np.int32, copy=False))
        return torch.from_numpy(distinct), sp.csr_array(parts, (x.shape[0], len(distinct)))

    def _distinct(self, columns: np.ndarray) -> np.ndarray:
        if len(self.place) <= MOST_FEATURES_TO_SCAN_AN_ENTRY * len(columns):
            self.is_present[columns] = True
            distinct = np.flatnonzero(self.is_present)
            self.is_present.fill(False)
            return distinct
        # Of the entries that write to one column's place, exactly one reads its own number back.
        entries = np.arange(len(columns), dtype=np.int32)
        self.place[columns] = entries
        return columns.compress(self.place.take(columns) == entries)


class CompactedStep:
    """`optimizer` is "Adam" or "Adagrad", at its default rate. Subclasses choose the products."""

    def __init__(
        self, weight: Tensor, bias: Tensor, upstream: Tensor, optimizer: str, eps: float
    ) -> None:
        self.weight, self.bias, self.upstream, self.eps = (
            weight.clone(),
            bias.clone(),
            upstream,
            eps,
        )
        self.is_adam = optimizer == "Adam"
        moments = range(2 if self.is_adam else 1)
        self.tables = [self.weight, *(torch.zeros_like(weight) for _ in moments)]
        self.bias_and_moments = [self.bias, *(torch.zeros_like(bias) for _ in moments)]
        self.buffers = [torch.empty_like(weight) for _ in self.tables]  # only used pages are mapped
        self.compact = Compactor(len(weight))
        self.steps = torch.zeros(())

    def product(self, x: sp.csr_array, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def gradient(self, x: sp.csr_array) -> Tensor:
        raise NotImplementedError

    def __call__(self, x: sp.csr_array) -> Tensor:
        rows, x = self.compact(x)
        gathered = [
            torch.index_select(table, 0, rows, out=buffer[: len(rows)])
            for table, buffer in zip(self.tables, self.buffers, strict=True)
        ]
        out = self.product(x, gathered[0])
        self.steps += 1
        # SparseAdam adds eps before it corrects the bias, and the fused Adam adds it after.
        correction = (1 - BETAS[1] ** self.steps.item()) ** 0.5 if self.is_adam else 1
        self._update(gathered, self.gradient(x), self.eps / correction)
        self._update(self.bias_and_moments, self.upstream.sum(0), self.eps)
        for table, updated in zip(self.tables, gathered, strict=True):
            _as_wide_elements(table).index_copy_(0, rows, _as_wide_elements(updated))
        return out

    def _update(self, parameter_and_moments: list[Tensor], gradient: Tensor, eps: float) -> None:
        parameter, *moments = ([tensor] for tensor in parameter_and_moments)
        tensors = (parameter, [gradient], *moments)
        options = {"eps": eps, "weight_decay": 0.0, "maximize": False}
        if self.is_adam:
            options |= {"beta1": BETAS[0], "beta2": BETAS[1], "amsgrad": False}
            torch._fused_adam_(*tensors, [], [self.steps], lr=1e-3, **options)
        else:
            torch._fused_adagrad_(*tensors, [self.steps], lr=1e-2, lr_decay=0.0, **options)


def _as_wide_elements(table: Tensor) -> Tensor:
    """index_copy_ moves an element at a time, whatever its size."""
    return table.view(torch.complex128) if table.shape[1] % 4 == 0 else table


def _parts(x: sp.csr_array) -> list[Tensor]:
    return [torch.from_numpy(part) for part in (x.indptr, x.indices, x.data)]


def _bags(x: sp.csr_array, table: Tensor) -> Tensor:
    offsets, indices, values = _parts(x)
    return nn.functional.embedding_bag(
        indices, table, offsets, mode="sum", per_sample_weights=values, include_last_offset=True
    )


class WithBags(CompactedStep):
    """FBGEMM for both products, which is worth a transpose when rows are wide."""

    def product(self, x: sp.csr_array, weight: Tensor) -> Tensor:
        return _bags(x, weight).add_(self.bias)

    def gradient(self, x: sp.csr_array) -> Tensor:
        return _bags(x.T.tocsr(), self.upstream)


class WithScipy(CompactedStep):
    """MKL's product, and SciPy's gradient, which needs no transpose."""

    def product(self, x: sp.csr_array, weight: Tensor) -> Tensor:
        csr = torch.sparse_csr_tensor(*_parts(x), x.shape, check_invariants=False)
        return torch.addmm(self.bias, csr, weight)

    def gradient(self, x: sp.csr_array) -> Tensor:
        return torch.from_numpy(x.T @ self.upstream.numpy())


COMPACTED_STEPS: dict[str, type[CompactedStep]] = {
    "compacted, EmbeddingBag": WithBags,
    "compacted, addmm + SciPy": WithScipy,
}
