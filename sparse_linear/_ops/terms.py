"""The value of a gradient that is not written out: its factors, its touched rows, or all of it."""

import math
from typing import Any

import torch
from torch import Tensor

from sparse_linear._core import streams
from sparse_linear._core.arguments import Batch, DenseGradient, Factors, Gradient, Rows, RowSparse
from sparse_linear._core.coordinates import is_stored
from sparse_linear._core.reference import Kernels
from sparse_linear._core.validation import MAX_EXTENT
from sparse_linear._ops.rows import as_factors, as_matrix

# There one thread sums a column's entries, and a popular column has one for each row.
_MOST_ROWS_FUSED_ON_A_GPU = 1024
_LEAST_BYTES_SUMMED_AT_ONCE = 512 << 10


class Terms:
    """It is `rows` plus the product of each of `factors`, or else `dense`, once there is that.

    Only a graph changes factors, so they may be shared. The rows are this object's own. After the
    move to `dense`, they remember which rows were touched.
    """

    replays: Any = None  # if a CUDA graph writes it: see _gpu/gradients.py

    def __init__(self, like: Tensor, shape: tuple[int, ...], kernels: Kernels) -> None:
        self.shape, self.dtype, self.device, self.kernels = shape, like.dtype, like.device, kernels
        self.factors: tuple[Factors, ...] = ()
        self.rows: Rows | None = None
        self.dense: Tensor | None = None
        self._factor_bytes = 0
        if kernels.has_streams:
            kernels.watch_for_replays(self)

    def replace(
        self, factors: tuple[Factors, ...], rows: Rows | None, dense: Tensor | None
    ) -> None:
        if self.kernels.has_streams:  # this stream may still be reading what is dropped
            streams.record_use(*self.parts())
        self.factors, self.rows, self.dense = factors, rows, dense
        self._factor_bytes = self._factor_bytes if factors else 0
        if self.replays is not None:
            self.replays.note_change(self)

    def copy(self) -> "Terms":
        other = Terms(self._empty(0), self.shape, self.kernels)
        other.add(self)
        return other

    def clear(self) -> None:
        if self.kernels.has_streams:
            self.kernels.watch_for_replays(self)
        self.replace((), None, None)

    def add(self, other: "Terms") -> None:
        if self.kernels.has_streams:
            streams.record_use(*other.parts())
        its_factors = other.factors  # it may be this very object, which adding its rows changes
        if other.rows is not None:
            self.add_rows(other.rows)
        for factors in its_factors:
            is_rewritten = other.replays is not None and not streams.is_capturing()
            self.add_factors(Factors(*map(Tensor.clone, factors)) if is_rewritten else factors)

    def parts(self) -> list[Tensor]:
        return [*(part for factors in self.factors for part in factors), *(self.rows or ())]

    def add_rows(self, rows: Rows) -> None:
        self.add_factors(as_factors(rows.row_ids[0].clone(), rows.values.clone()))

    def add_factors(self, factors: Factors) -> None:
        """Summing costs a pass over the rows, so it waits until the factors weigh as much."""
        if not self._factor_bytes:
            self._factor_bytes = sum(part.nbytes for each in self.factors for part in each)
        is_vast = self._factor_bytes > MAX_EXTENT // 2
        entries = sum(len(each.indices) for each in self.factors) if is_vast else 0
        if entries + len(factors.indices) > MAX_EXTENT // 2:
            self.as_rows()
        self._factor_bytes += sum(part.nbytes for part in factors)
        self.replace((*self.factors, factors), self.rows, None)
        first = self.factors[0]
        rows = len(first.indices) if self.rows is None else len(self.rows.values)
        most_bytes = min(rows, self.shape[0] // 4) * first.upstream.shape[1] * self.dtype.itemsize
        if self._factor_bytes > most_bytes and (len(self.factors) > 1 or self.rows is not None):
            self.as_rows()

    def scale(self, operation: Any, number: Any) -> None:
        """A 16-bit factor could overflow or vanish where the gradient would not."""
        if self.dtype.itemsize == 2:
            self.as_rows()
        if self.rows is not None:
            operation(self.rows.values, number)
        scaled = (f._replace(upstream=operation(f.upstream.clone(), number)) for f in self.factors)
        self.replace(tuple(scaled), self.rows, None)

    def as_rows(self) -> Rows:
        if self.factors:
            self.replace((), self._summed(), None)
        elif self.rows is None:
            values = self._empty(0, math.prod(self.shape[1:]))
            self.replace((), RowSparse(self._empty(1, 0).long(), values), None)
        assert self.rows is not None
        if self.kernels.has_streams:
            streams.record_use(*self.rows)
        return self.rows

    def read(self) -> Tensor:
        """All of it, perhaps in a copy."""
        if self.dense is not None:
            return self.dense
        (row_ids,), values = self.as_rows()
        dense = self._empty(self.shape[0], values.shape[1]).zero_()
        # Padding adds its negative zeros to the last row.
        return dense.index_add_(0, row_ids.clamp(max=self.shape[0] - 1), values).view(self.shape)

    def write_out(self) -> Tensor:
        if self.dense is None:
            with torch.inference_mode(False), torch.no_grad():
                dense = self.read().detach()
            self.replace((), self.rows, dense)
        assert self.dense is not None
        return self.dense

    def for_repeated_step(self, form: tuple[torch.Size, torch.dtype]) -> Gradient | None:
        """If it is not written out, and is a matrix of this shape and type."""
        fits = self.dense is None and (self.shape, self.dtype) == form and len(self.shape) == 2
        return self.for_step(None, False) if fits else None

    def for_step(self, dense: Tensor | None, wants_rows: bool) -> Gradient:
        """`dense` is the written-out tensor as it is now, which its user may have replaced."""
        if dense is None:
            if self.kernels.has_streams:
                streams.record_use(*self.parts())
                if sum(len(each.upstream) for each in self.factors) > _MOST_ROWS_FUSED_ON_A_GPU:
                    return self._summed()
            if len(self.factors) == 1 and self.rows is None:
                return self.factors[0]
            return self._joined() if self.factors else self.as_rows()
        values = as_matrix(dense).resolve_neg().contiguous()
        if not wants_rows:
            return DenseGradient(None, values)
        if self.kernels.has_streams and streams.is_capturing():
            raise RuntimeError(
                "a lazy step cannot be captured after a view of its gradient or a write into it, "
                "since it must wait to learn the touched rows. Use updates='dense'."
            )
        # Looking at a gradient must not change the step, even for a touched row of zeros.
        is_touched = (values != 0).any(1)
        if self.rows is not None and self.rows.values.shape[1:] == values.shape[1:]:
            is_real = self.rows.row_ids[0] < len(values)
            touched, before = self.rows.row_ids[0][is_real], self.rows.values[is_real]
            is_same = torch.equal(values[touched], before.to(values))
            if is_same and is_touched.sum() == is_touched[touched].sum():
                is_touched[touched] = True
        if is_touched.all():
            return DenseGradient(None, values)
        row_ids = is_touched.nonzero().T.contiguous()
        return RowSparse(row_ids, values[row_ids[0]])

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def _summed(self) -> Rows:
        joined = self._joined()
        return self.kernels.touched_rows(joined.batch(self.shape[0]), joined.upstream, 1.0)

    def _joined(self) -> Factors:
        rows = () if self.rows is None else (as_factors(self.rows.row_ids[0], self.rows.values),)
        return joined((*rows, *self.factors), self.kernels.has_streams)


def joined(parts: tuple[Factors, ...], has_spare_room: bool) -> Factors:
    """One below another. Spare room falls into the next part's rows, with a column that is void."""
    if len(parts) == 1:
        return parts[0]
    offsets, indices, entries = [], [], 0
    for part in parts:
        offsets.append(part.offsets[:-1] + entries)
        count = len(part.indices)
        is_void = ~is_stored(part.offsets, count) if has_spare_room else None
        indices.append(part.indices if is_void is None else part.indices.masked_fill(is_void, -1))
        entries += count
    offsets.append(parts[0].offsets.new_full((1,), entries))
    values, upstream = ([part[i] for part in parts] for i in (2, 3))
    return Factors(*map(torch.cat, (offsets, indices, values, upstream)))


def is_better_summed(x: Batch, upstream: Tensor) -> bool:
    """Than copied, on a CPU. A 16-bit sum waits, so that terms added to it are rounded together."""
    is_large = upstream.nbytes >= _LEAST_BYTES_SUMMED_AT_ONCE
    return is_large and upstream.itemsize > 2 and math.prod(x.shape[:-1]) >= 4 * x.shape[-1]


def terms_of(
    x: Batch, upstream: Tensor, alpha: float, shape: tuple[int, ...], kernels: Kernels, owns: bool
) -> Terms:
    """For `alpha * x.T @ upstream`. It copies `upstream`, and `x` unless it `owns` that."""
    if alpha == 1 and (kernels.has_streams or not is_better_summed(x, upstream)):
        return terms_of_copy(x, kernels.copy_as_matrix(upstream), shape, kernels, owns)
    terms = Terms(upstream, shape, kernels)
    terms.replace((), kernels.touched_rows(x, upstream, alpha), None)
    return terms


def terms_of_copy(
    x: Batch, copy: Tensor, shape: tuple[int, ...], kernels: Kernels, owns: bool
) -> Terms:
    terms = Terms(copy, shape, kernels)
    offsets, indices, values = x.offsets, x.indices, x.values
    if not owns:
        offsets, indices, values = kernels.checked_copies(x)
    terms.factors = (Factors(offsets, indices, values, copy),)
    if terms.replays is not None:
        terms.replays.note_change(terms)
    return terms
