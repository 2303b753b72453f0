"""Every operation in plain PyTorch: the definition of the results, and the fallback.

It runs on any device and under any transform, and needs memory for stored entries x width. It
cannot raise on a bad index without waiting for the device, so that entry's output row is NaN.
Entries after the last row are spare room, and count for nothing.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparse_linear._core.arguments import (
    Batch,
    Clock,
    Factors,
    Gradient,
    PaddedRows,
    QuantizedWeight,
    Rows,
    RowSparse,
    Rule,
    WeightAndMoments,
)
from sparse_linear._core.coordinates import add_up, is_stored, row_of_each_entry
from sparse_linear._core.rounding import count_after, rounded
from sparse_linear._core.validation import check_structure


class Kernels:
    """Arguments are checked: shapes fit, and real tensors share one type and one device."""

    has_streams = False  # if so, it has these further methods of _gpu/kernels.py
    watch_for_replays: Callable[[Any], None]
    is_capturing_onto: Callable[[Tensor | None], bool]

    def capture_id(self) -> int:
        """A number for the CUDA graph that is being captured, where that can be known."""
        return 0

    def new_gradient(self, like: Tensor, shape: tuple[int, ...], is_dense: bool) -> Tensor:
        return like.new_empty(shape)

    def forward(
        self, x: Batch, weight: Tensor, bias: Tensor | None, alpha: float, beta: float
    ) -> Tensor:
        """`alpha * x @ weight + beta * bias`, for a bias of one row or of the result's shape."""
        out = _product(x, lambda columns: _wide_rows(weight, columns)) * alpha
        if bias is not None:
            out = out + widened(bias) * beta
        return out.to(weight.dtype)

    def quantized_forward(self, x: Batch, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        """`x @ weight + bias`, where the values, the bias and the result are float32."""
        out = _product(x, weight.rows)
        return out if bias is None else out + bias

    def weight_gradient(self, x: Batch, upstream: Tensor, alpha: float) -> Tensor:
        """`alpha * x.T @ upstream`."""
        rows, columns, valid = _entries(x)
        terms = widened(x.values)[:, None] * _wide_rows(_as_matrix(upstream), rows)
        terms = torch.where(valid[:, None], terms, 0)
        return (add_up(terms, columns, x.shape[-1]) * alpha).to(upstream.dtype)

    def sparse_weight_gradient(self, x: Batch, upstream: Tensor, alpha: float) -> RowSparse:
        """The rows of the weight gradient for the distinct columns of `x`."""
        rows, columns, valid = _entries(x)
        touched, slots = columns[valid].unique(return_inverse=True)
        terms = widened(x.values[valid])[:, None] * _wide_rows(_as_matrix(upstream), rows[valid])
        sums = add_up(terms, slots, len(touched))
        return RowSparse(touched[None], (sums * alpha).to(upstream.dtype))

    def touched_rows(self, x: Batch, upstream: Tensor, alpha: float) -> Rows:
        """The same, for a step to use later. It is padded where the work must not wait."""
        if not self.has_streams:
            check_structure(x.offsets, x.indices, x.shape[-1])
        return self.sparse_weight_gradient(x, upstream, alpha)

    def is_ascending(self, row_ids: Tensor, count: int) -> bool:
        """Whether they are distinct, in order, and all in [0, count)."""
        ends = (row_ids.new_full((1,), -1), row_ids.flatten(), row_ids.new_full((1,), count))
        return bool((torch.cat(ends).diff() > 0).all())

    def copies(self, x: Batch) -> tuple[Tensor, ...]:
        return x.offsets.clone(), x.indices.clone(), x.values.clone()

    def checked_copies(self, x: Batch) -> tuple[Tensor, ...]:
        """For a step to use later, when it would be too late to refuse them."""
        offsets, indices, values = x.offsets.clone(), x.indices.clone(), x.values.resolve_neg()
        if not self.has_streams:  # a GPU's kernels pass over a bad entry
            check_structure(offsets, indices, x.shape[-1])
        return offsets, indices, values.clone(memory_format=torch.contiguous_format)

    def copy_as_matrix(self, tensor: Tensor) -> Tensor:
        matrix = _as_matrix(tensor)
        return self.new_gradient(matrix, matrix.shape, False).copy_(matrix)

    def copy_as_vector(self, tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format).view(-1)

    def count_columns(self, indices: Tensor, features: int, most: int) -> int:
        """How many are distinct. It may stop at `most`."""
        return len(indices.unique())

    def values_gradient(
        self, x: Batch, upstream: Tensor, weight: Tensor, alpha: float, bias: Tensor | None = None
    ) -> Tensor:
        """`alpha * upstream @ weight.T + bias` at the entries of `x`, whose values are unused."""
        rows, columns, valid = _entries(x)
        sums = (_wide_rows(_as_matrix(upstream), rows) * _wide_rows(weight, columns)).sum(1) * alpha
        if bias is not None:
            sums = sums + _wide_rows(bias, columns)
        return _without_spare_room(x, torch.where(valid, sums, math.nan)).to(weight.dtype)

    def bias_gradient(self, upstream: Tensor, beta: float) -> Tensor:
        """`beta` times the sum of the rows of `upstream`."""
        wide = torch.promote_types(upstream.dtype, torch.float32)
        sums = _as_matrix(upstream).sum(0, dtype=wide)
        return (sums if beta == 1 else sums * beta).to(upstream.dtype)

    def update(
        self,
        parts: tuple[Any, ...],
        gradient: Gradient,
        rule: Rule,
        every_row: bool,
        clock: Clock | Tensor | None = None,
        history: Any = None,
        stamps: Tensor | None = None,
    ) -> bool:
        """Steps the gradient's rows or, with zeros for the others, every row.

        `parts` are those of a WeightAndMoments. `clock` counts the steps: a tensor on the CPU, or a
        Clock, which also sets the numbers of the rule that change from step to step. A `history`
        records the step for the other rows, and these get its number as their `stamps`. If it
        refuses, nothing changes and this is False.
        """
        tensors = WeightAndMoments(*parts)
        if isinstance(gradient, Factors):
            x = gradient.batch(len(tensors.weight))
            gradient = Kernels.sparse_weight_gradient(self, x, gradient.upstream, 1.0)
        if isinstance(gradient, PaddedRows):
            gradient = gradient.without_padding(len(tensors.weight))
        if history is not None and stamps is not None:
            take_step = partial(Kernels.update, self, tensors, gradient, rule, False, clock)
            if is_taken := bool(history.record(rule, take_step)):
                stamps.data[gradient.row_ids] = history.steps
            return is_taken
        counter = clock.steps if isinstance(clock, Clock) else clock
        step = 1 if counter is None else int(counter) + 1
        if isinstance(clock, Clock):
            rule = _at_step(rule, clock, step)
        row_ids = None if gradient.row_ids is None else gradient.row_ids[0]
        values = widened(gradient.values)
        chosen = slice(None) if every_row or row_ids is None else row_ids
        before = _rows_of(tensors, chosen)
        if every_row and row_ids is not None:
            values = torch.zeros_like(before.weight).index_copy_(0, row_ids, values)
        after = rule.step(before, values)
        weight = rounded(after.weight, tensors.weight, chosen, step)
        _put_rows(tensors, chosen, after._replace(weight=weight))
        if counter is not None:
            counter.fill_(count_after(step, tensors.weight))
        return True

    def catch_up(
        self,
        tensors: WeightAndMoments,
        indices: Tensor | None,
        stamps: Tensor,
        drifts: Tensor,
        steps: int,
        are_distinct: bool,
    ) -> None:
        """Brings the indexed rows, or all, up to date, and stamps them `steps`.

        A row with stamp `s < steps` has missed the steps since, which amount to `drifts[s]`.
        """
        count = len(stamps)
        rows = torch.arange(count, device=stamps.device) if indices is None else indices.unique()
        rows = rows[(rows >= 0) & (rows < count)]
        due = rows[stamps[rows] < steps]
        weight, first, second, _ = _rows_of(tensors, due)
        drifts = drifts[stamps[due]].to(weight.dtype).T[:, :, None]
        keep, from_first, from_weight, first_keep, second_keep = drifts[:5]
        if first is None:
            weight = keep * weight
        elif second is None:
            decay = torch.where(from_weight == 0, 0, from_weight * weight)
            weight, first = keep * weight + from_first * first, decay + first_keep * first
        else:
            pull = (drifts[5:7] / (second.sqrt() + drifts[7:9])).sum(0)
            weight = keep * weight - pull * first
            first, second = first_keep * first, second_keep * second
        _put_rows(tensors, due, WeightAndMoments(weight, first, second))
        stamps.data[rows] = steps


REFERENCE = Kernels()


def _product(x: Batch, rows_of_weight: Callable[[Tensor], Tensor]) -> Tensor:
    _, columns, valid = _entries(x)
    values = torch.where(valid, widened(x.values), math.nan)
    terms = _without_spare_room(x, values)[:, None] * rows_of_weight(columns)
    # Spare room goes to a row of its own, which is dropped.
    count = x.offsets.shape[0] - 1
    sums = add_up(terms, row_of_each_entry(x.offsets, x.indices.shape[0]), count + 1)[:count]
    return sums.view(*x.shape[:-1], terms.shape[1])


def _at_step(rule: Any, clock: Clock, step: int) -> Any:
    pace = zip(("rate", "shrink", "eps"), clock.schedule.at(float(clock.lr), step), strict=True)
    return rule._replace(**{name: number for name, number in pace if name in rule._fields})


def _rows_of(tensors: WeightAndMoments, rows: Tensor | slice) -> WeightAndMoments:
    moments = (None if moment is None else moment[rows] for moment in tensors[1:])
    return WeightAndMoments(widened(tensors.weight.data[rows]), *moments)


def _put_rows(tensors: WeightAndMoments, rows: Tensor | slice, results: WeightAndMoments) -> None:
    for whole, result in zip(tensors, results, strict=True):
        if whole is not None and result is not None:
            whole.data[rows] = result.to(whole.dtype)  # as in native code, the version stays


def _entries(x: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """The row and column of each entry, both safe to index with, and whether it was valid."""
    rows = row_of_each_entry(x.offsets, x.indices.shape[0]).clamp(max=x.offsets.shape[0] - 2)
    valid = valid_entries(x)
    return rows, torch.where(valid, x.indices, 0).long(), valid


def valid_entries(x: Batch) -> Tensor:
    indices: Tensor = x.indices
    features: int = x.shape[-1]
    return (indices >= 0) & (indices < features) & is_stored(x.offsets, indices.shape[0])


def _without_spare_room(x: Batch, of_entries: Tensor) -> Tensor:
    return torch.where(is_stored(x.offsets, x.indices.shape[0]), of_entries, 0)


def _wide_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    return widened(tensor.index_select(0, rows))


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
