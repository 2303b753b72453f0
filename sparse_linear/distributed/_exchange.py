"""The messages of one call of a sharded layer, and the checks that all ranks are making it."""

import enum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparse_linear._core.validation import check_extent
from sparse_linear.distributed._dtensor import group_of
from sparse_linear.distributed._parcels import Parcels


def gathered(item: Any, group: Any) -> list[Any]:
    """Every rank's object."""
    items = [item] * dist.get_world_size(group)
    dist.all_gather_object(items, item, group)
    return items


class Phase(enum.IntEnum):
    INFERENCE = enum.auto()
    TRAINING = enum.auto()
    BACKWARD = enum.auto()
    REFUSAL = enum.auto()


class Exchange:
    """`rows`, `entries` and `outputs` count what goes to each rank, and what comes from each."""

    def __init__(self, weight: Tensor, call: tuple[int, int]) -> None:
        self._group, self._device, self._call = group_of(weight), weight.device, call
        self.ranks, self._rank = self._group.size(), self._group.rank()

    def refuse(self) -> None:
        """Tells the other ranks, so that they raise too, at once, and the group stays usable."""
        self._headers(Phase.REFUSAL, [])

    def begin(self, parcels: Parcels, phase: Phase, wants_values_gradient: bool) -> None:
        counts = [*parcels.row_counts, *parcels.entry_counts]
        headers = self.agree(phase, [wants_values_gradient, *counts])
        self.has_values_gradient = bool(headers[:, 0].any())
        rows, entries = headers[:, 1:].split(self.ranks, 1)
        check_extent(int(rows.sum(0).max()), "rows from all ranks")
        check_extent(int(entries.sum(0).max()), "stored entries from all ranks")
        self.rows = parcels.row_counts, rows[:, self._rank].tolist()
        self.entries = parcels.entry_counts, entries[:, self._rank].tolist()
        self.outputs = (
            [count * width for count, width in zip(self.rows[0], parcels.widths, strict=True)],
            [count * parcels.widths[self._rank] for count in self.rows[1]],
        )

    def send(self, flat: Tensor, counts: tuple[list[int], list[int]]) -> Tensor:
        sent, received = counts
        out = flat.new_empty(sum(received))
        dist.all_to_all_single(out, flat.contiguous(), received, sent, self._group)
        return out

    def send_back(self, flat: Tensor, counts: tuple[list[int], list[int]]) -> Tensor:
        return self.send(flat, counts[::-1])

    def _headers(self, phase: Phase, numbers: list[int]) -> Tensor:
        """They have one length, so that ranks which are out of step can still read each other's."""
        header = [phase, *self._call, *numbers]
        header += [0] * (4 + 2 * self.ranks - len(header))
        copies = torch.tensor(header, device=self._device).repeat(self.ranks)
        sizes = [len(header)] * self.ranks
        return self.send(copies, (sizes, sizes)).view(self.ranks, -1).cpu()

    def agree(self, phase: Phase, numbers: list[int]) -> Tensor:
        """Returns every rank's numbers, or raises unless all are in this phase of this call."""
        headers = self._headers(phase, numbers)
        for rank, (their_phase, *their_call) in enumerate(headers[:, :3].tolist()):
            if their_phase == Phase.REFUSAL:
                raise RuntimeError(
                    f"rank {rank} gave a sharded layer a bad batch, and its own error says why"
                )
            if their_phase != phase or tuple(their_call) != self._call:
                what = "this call" if tuple(their_call) == self._call else "another call or layer"
                raise RuntimeError(
                    f"this rank is in {phase.name.lower()} on a sharded layer, but rank {rank} is "
                    f"in {Phase(their_phase).name.lower()} on {what}. All ranks must make the same "
                    "calls and backward passes in one order, if need be on batches with no rows."
                )
        return headers[:, 3:]
