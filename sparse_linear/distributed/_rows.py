"""The exchange of row-sparse gradients between replicas."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparse_linear._core import streams
from sparse_linear._core.coordinates import offsets_of_lengths
from sparse_linear._core.slots import Slot, slots
from sparse_linear._ops.rows import as_gradient, rows_of, sum_by_row_id


def sum_over_ranks(
    gradient: Tensor, parameter: Tensor, group: Any, scale: float, is_used: bool
) -> tuple[Tensor, bool]:
    """Returns it, scaled, and whether any rank used the parameter.

    Each rank gathers all the rows and adds them in rank order, so all get the same bits.
    """
    if streams.is_capturing():
        raise RuntimeError(
            "the exchange of a sparse gradient cannot be captured, since the ranks must wait for "
            "its size. Use sparse_grad=False, or do not capture the step."
        )
    (row_ids,), rows = rows_of(gradient)[:2]
    slot = slots.get(id(parameter), Slot())
    slot.is_replicated = True
    is_in_step = slot.updater.is_in_step_with_other_ranks(row_ids)
    header = row_ids.new_tensor([len(row_ids), is_in_step, is_used])
    counts, are_in_step, are_used = _all_gather(header, 3, group).T
    if not are_in_step.all():
        # One rank evaluated or saved. Drift applied at the same step rounds the same on all.
        slot.updater.settle("a use of it on one of the ranks")

    most = max(int(counts.max()), 1)
    is_real = (torch.arange(most, device=counts.device) < counts[:, None]).flatten()
    all_ids = _all_gather(row_ids, most, group).flatten()[is_real]
    all_rows = _all_gather(rows, most, group).flatten(0, 1)

    offsets = offsets_of_lengths(is_real)  # padding has no id
    total = sum_by_row_id(all_ids, all_rows, len(gradient), scale, offsets)
    return as_gradient(total, gradient.shape), bool(are_used.any())


def _all_gather(tensor: Tensor, length: int, group: Any) -> Tensor:
    """Each rank's tensor, padded to one length as NCCL requires, along a new first dimension."""
    if len(tensor) < length:
        tensor = torch.cat([tensor, tensor.new_zeros((length - len(tensor), *tensor.shape[1:]))])
    gathered = tensor.new_empty((dist.get_world_size(group), *tensor.shape))
    dist.all_gather(list(gathered), tensor, group)
    return gathered
