"""The exchange between replicas of a gradient that has only some rows."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparse_linear._core import streams
from sparse_linear._core.arguments import Factors, Gradient, Rows
from sparse_linear._core.kernels import kernels_for
from sparse_linear._core.slots import Slot, memory_of, slots
from sparse_linear._ops.gradient import FactoredGradient
from sparse_linear._ops.rows import as_factors, as_gradient, rows_of
from sparse_linear._ops.terms import Terms, joined


class _Header(NamedTuple):
    is_used: bool
    is_dense: bool
    is_in_step: bool
    rows: int = 0  # of the factors
    entries: int = 0


def sum_over_ranks(
    gradient: Tensor | None, parameter: Tensor, group: Any, scale: float, as_coo: bool
) -> Tensor | None:
    """Returns it, scaled, or None if no rank has one. All get the same bits.

    Each rank sends its factors or its rows, whichever are smaller, and joins all in rank order.
    """
    like = memory_of(parameter)
    if streams.is_capturing():
        if as_coo or gradient is None:
            raise RuntimeError(
                "the exchange of a sparse gradient cannot be captured, since the ranks must wait "
                "for its size. Use sparse_grad=False, or do not capture the step."
            )
        return _dense_sum(gradient, like, group, scale)
    slot = slots.get(id(parameter), Slot())
    slot.is_replicated = True
    own = _smaller_form(gradient, like, as_coo)
    is_in_step = own is not None and slot.updater.is_in_step_with_other_ranks(own.indices)
    sizes = () if own is None else (len(own.upstream), len(own.indices))
    header = _Header(gradient is not None, own is None, is_in_step, *sizes)
    gathered = _all_gather(torch.tensor(header, device=like.device, dtype=torch.int64), None, group)
    headers = [_Header(*numbers) for numbers in gathered.tolist()]
    if not all(each.is_in_step or each.is_dense for each in headers):
        # One rank evaluated or saved. Drift applied at the same step rounds the same on all.
        slot.updater.settle("a use of it on one of the ranks")
    if not any(each.is_used for each in headers):
        return None
    if own is None or any(each.is_dense for each in headers):
        return _dense_sum(gradient, like, group, scale)

    kernels = kernels_for(like)
    factors = joined(_of_every_rank(own, headers, group), kernels.has_streams)
    if as_coo:
        batch = factors.batch(len(like))
        return as_gradient(
            kernels.sparse_weight_gradient(batch, factors.upstream, scale), like.shape
        )
    terms = Terms(like, like.shape, kernels)
    terms.add_factors(factors._replace(upstream=factors.upstream * scale))
    return FactoredGradient(terms)


def _smaller_form(gradient: Tensor | None, like: Tensor, as_coo: bool) -> Factors | None:
    """None if it must be sent dense. Rows are factors too, of a one-hot batch."""
    found: Gradient | Rows
    if gradient is None:
        found = Terms(like, like.shape, kernels_for(like)).as_rows()
    elif as_coo or gradient.is_sparse:
        found = rows_of(gradient)
    elif type(gradient) is FactoredGradient:
        terms = gradient.terms
        found = terms.for_step(gradient.written_out() if gradient.is_written_out() else None, True)
        if isinstance(found, Factors):
            row_bytes = found.upstream.shape[1] * like.itemsize
            as_many_rows = sum(part.nbytes for part in found) // (row_bytes + 12 + like.itemsize)
            if terms.kernels.count_columns(found.indices, len(like), as_many_rows) >= as_many_rows:
                return found
            found = terms.as_rows()
    else:
        return None
    if found.row_ids is None:
        return None
    is_real = found.row_ids[0] < len(like)
    return as_factors(found.row_ids[0][is_real], found.values[is_real])


def _of_every_rank(own: Factors, headers: list[_Header], group: Any) -> tuple[Factors, ...]:
    rows, entries = max(each.rows for each in headers), max(each.entries for each in headers)
    width = own.upstream.shape[1]
    numbers = _all_gather(
        torch.cat([own.offsets.int(), own.indices.int()]), rows + 1 + entries, group
    )
    reals = _all_gather(
        torch.cat([own.values, own.upstream.flatten()]), entries + rows * width, group
    )
    return tuple(
        Factors(
            integers[: each.rows + 1],
            integers[each.rows + 1 :][: each.entries],
            floats[: each.entries],
            floats[each.entries :][: each.rows * width].view(each.rows, width),
        )
        for integers, floats, each in zip(numbers, reals, headers, strict=True)
    )


def _dense_sum(gradient: Tensor | None, like: Tensor, group: Any, scale: float) -> Tensor:
    if isinstance(gradient, FactoredGradient):
        gradient = gradient.written_out()
    total = (
        torch.zeros_like(like) if gradient is None else gradient.detach().to_dense().contiguous()
    )
    dist.all_reduce(total.mul_(scale), group=group)
    return total


def _all_gather(vector: Tensor, length: int | None, group: Any) -> Tensor:
    """Each rank's vector, padded to one length as NCCL requires, as the rows of a matrix."""
    if length is not None:
        vector = torch.nn.functional.pad(vector, (0, max(length, 1) - len(vector)))
    gathered = vector.new_empty((dist.get_world_size(group), len(vector)))
    dist.all_gather(list(gathered), vector, group)
    return gathered
