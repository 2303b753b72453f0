"""What `Join` needs beyond PyTorch's hook, when some ranks run out of batches before others."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from sparse_linear._training import guard
from sparse_linear.distributed._holders import alive, holds


class Hook(JoinHook):
    """A rank that has joined takes no steps, so at the end it is sent the optimizers' state too.

    With the weights alone, the replicas would drift apart in the next epoch.
    """

    def __init__(
        self, stock: JoinHook, model: DistributedDataParallel, check_shadow: Callable[[], None]
    ) -> None:
        self._stock, self._model, self._check_shadow = stock, model, check_shadow

    def main_hook(self) -> None:
        self._check_shadow()
        self._stock.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._stock.post_hook(is_last_joiner)
        group = self._model.process_group
        are_last = _gathered(is_last_joiner, group)
        if all(are_last):
            return
        source = max(rank for rank, is_last in enumerate(are_last) if is_last)  # as PyTorch's
        optimizers, parameters = alive(torch.optim.Optimizer), list(self._model.parameters())
        holders = [[found for found in optimizers if holds(found, p)] for p in parameters]
        counts = _gathered([len(found) for found in holders], group)
        for parameter, found, *numbers in zip(parameters, holders, *counts, strict=True):
            guard.interrupt(parameter, "the end of Join")
            if set(numbers) == {1}:  # under ZeRO one rank has two, and the state is its alone
                _broadcast_state(found[0].state, parameter, source, group)


def _gathered(item: Any, group: Any) -> list[Any]:
    items = [item] * dist.get_world_size(group)
    dist.all_gather_object(items, item, group)
    return items


def _broadcast_state(states: dict[Tensor, Any], parameter: Tensor, source: int, group: Any) -> None:
    state = states.get(parameter, {})
    large = {name: t for name, t in state.items() if isinstance(t, Tensor) and t.dim() > 0}
    # Small values travel in the list, and the rest as meta tensors that give their form.
    forms = [state | {name: torch.empty_like(t, device="meta") for name, t in large.items()}]
    dist.broadcast_object_list(forms, group=group, group_src=source)
    for name, form in forms[0].items():
        if not (isinstance(form, Tensor) and form.is_meta):
            is_on_device = isinstance(form, Tensor) and not form.is_cpu
            state[name] = form.to(parameter.device) if is_on_device else form
            continue
        if name not in large or large[name].dtype != form.dtype:
            state[name] = torch.empty_like(form, device=parameter.device)
        dist.broadcast(state[name], group=group, group_src=source)
    if state:
        states[parameter] = state
