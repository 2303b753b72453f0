"""What `Join` needs beyond PyTorch's hook, when some ranks run out of batches before others."""

import gc
import numbers
import weakref
import zlib
from collections import defaultdict
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map_only  # until pytrees are public

from sparse_linear._core.slots import settle
from sparse_linear.distributed._exchange import gathered
from sparse_linear.distributed._private import is_in_backward


def compare_options(refs: list[weakref.ref[Optimizer]], group: Any, device: torch.device) -> None:
    """Notices a schedule that cannot be sent, such as one with the user's own count of steps.

    It raises on every rank or on none. A rank that has joined takes part, but has no say.
    """
    optimizers = [found() if is_in_backward() else None for found in refs]
    digests = [None if one is None else _digest(one.param_groups) for one in optimizers]
    signed = [(-(2**32),) * 2 if digest is None else (digest, -digest) for digest in digests]
    extremes = torch.tensor(signed, device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if (extremes.sum(1) > 0).any():
        rates = [options.get("lr") for one in optimizers if one for options in one.param_groups]
        raise RuntimeError(
            f"the ranks' optimizers have different options (here lr is {rates}), so the "
            "replicas would drift apart. Under Join, ranks count different numbers of batches. "
            "Use one Join for each epoch, and a scheduler of torch.optim.lr_scheduler, or else "
            "compute the options from numbers that are the same on every rank."
        )


class Hook(JoinHook):
    """A rank that has joined takes no steps, so at the end it is sent all that steps change.

    With the weights alone, the replicas would drift apart in the next epoch.
    """

    def __init__(self, stock: JoinHook, model: Any) -> None:
        self._stock, self._model = stock, model
        self._watch_trainers()

    def _watch_trainers(self) -> tuple[list[Any], list[list[Any]]]:
        """Returns those that can be sent, whose options the wrapper now compares, and the twins."""
        found = _trainers(self._model)
        single = [same[0] for same in found if len(same) == 1]
        optimizers = (one for one in single if isinstance(one, Optimizer))
        self._model._mean.optimizers = list(map(weakref.ref, optimizers))
        return single, [same for same in found if len(same) > 1]

    def main_hook(self) -> None:
        mean = self._model._mean
        # The reducer makes new buckets after the first pass, and only a pass fills a sparse one.
        if mean.weights and (not mean.has_run or self._model.reducer._rebuild_buckets()):
            raise RuntimeError(
                "this rank has joined before its second backward pass, which PyTorch cannot follow "
                "with sparse gradients. Give it two batches, which may have no rows."
            )
        self._stock.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._stock.post_hook(is_last_joiner)
        group, device = self._model.process_group, self._model.device
        are_last = gathered(is_last_joiner, group)
        if all(are_last):
            return
        source = max(rank for rank, is_last in enumerate(are_last) if is_last)  # as PyTorch's
        from_source = partial(_from_source, source=source, group=group, device=device)
        parameters = dict.fromkeys(self._model.parameters())
        for parameter in parameters:
            settle(parameter, "the end of Join")
        single, all_twins = self._watch_trainers()
        for trainer in single:
            if isinstance(trainer, Optimizer):
                for options in trainer.param_groups:
                    for name, value in from_source(_data_in(options)).items():
                        _put(options, name, value)
                    for parameter in (p for p in options["params"] if p in parameters):
                        _broadcast_state(trainer.state, parameter, source, group)
            else:
                state = trainer.state_dict()
                trainer.load_state_dict(state | from_source(_data_in(state)))
        for twins in all_twins:
            _check_twins(twins, group)


def _trainers(model: DistributedDataParallel) -> list[list[Any]]:
    """The model's optimizers and schedulers, and the loss scalers, in one order on every rank.

    Those in one list cannot be told apart. Left out is what some rank lacks, as with ZeRO's parts.
    """
    places = {id(parameter): place for place, parameter in enumerate(model.parameters())}
    found = defaultdict(list)
    gc.collect()  # nothing leads from a model to its schedulers and scalers but the collector
    kinds = (Optimizer, LRScheduler, GradScaler)
    for one in (each for each in gc.get_objects() if issubclass(type(each), kinds)):
        optimizer = getattr(one, "optimizer", one) if isinstance(one, LRScheduler) else one
        groups = getattr(optimizer, "param_groups", ())
        held = tuple(tuple(places.get(id(p), -1) for p in group["params"]) for group in groups)
        if isinstance(one, GradScaler) or any(place >= 0 for group in held for place in group):
            found[type(one).__name__, type(optimizer).__name__, held].append(one)
    counts = gathered({key: len(same) for key, same in found.items()}, model.process_group)
    shared = sorted(key for key in found if all(key in theirs for theirs in counts))
    # Each rank must see twins if any does.
    return [found[key] * max(theirs[key] for theirs in counts) for key in shared]


def _check_twins(twins: list[Any], group: Any) -> None:
    """Schedulers have no need to be sent if they are stepped by epoch, or are within another."""
    is_optimizer = isinstance(twins[0], Optimizer)
    states = [] if is_optimizer else sorted(_digest([one.state_dict()]) for one in twins)
    if is_optimizer or any(theirs != states for theirs in gathered(states, group)):
        raise RuntimeError(
            f"this model has several of {type(twins[0]).__name__}, and Join cannot tell which is "
            "which, to send their state to the ranks that ran out. Delete all but one, or put "
            "schedulers in a ChainedScheduler."
        )


def _data_in(entries: dict[str, Any]) -> dict[str, Any]:
    """Leaves out parameters, functions and other objects, of which each rank keeps its own."""
    return {name: value for name, value in entries.items() if name != "params" and _is_data(value)}


def _is_data(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, numbers.Number | str | Tensor | None)


def _digest(tables: list[dict[str, Any]]) -> int:
    """Of nine digits, since unlike processors may round a schedule's last bit differently."""
    data = tree_map_only(Tensor, Tensor.tolist, [sorted(_data_in(t).items()) for t in tables])
    return zlib.crc32(repr(tree_map_only(float, "{:.9g}".format, data)).encode())


def _from_source(entries: dict[str, Any], source: int, group: Any, device: torch.device) -> Any:
    """The source's entries. Tensors on its accelerator, however nested, go to `device`."""
    dist.broadcast_object_list(items := [entries], group=group, group_src=source)
    return tree_map_only(Tensor, lambda t: t if t.is_cpu or t.is_meta else t.to(device), items[0])


def _put(entries: dict[str, Any], name: str, value: Any) -> None:
    if _are_alike(entries.get(name), value):
        entries[name].detach().copy_(value)  # a captured step reads this very tensor
    else:
        entries[name] = value


def _are_alike(own: Any, theirs: Any) -> bool:
    are_dense = all(isinstance(each, Tensor) and not each.is_sparse for each in (own, theirs))
    return are_dense and (own.shape, own.dtype) == (theirs.shape, theirs.dtype)


def _broadcast_state(states: dict[Tensor, Any], parameter: Tensor, source: int, group: Any) -> None:
    state = states.get(parameter, {})
    dense = {name: t for name, t in state.items() if isinstance(t, Tensor) and not t.is_sparse}
    # Small and sparse values travel in the list, and the rest as meta tensors that give their form.
    forms = {name: torch.empty_like(t, device="meta") for name, t in dense.items() if t.dim() > 0}
    for name, value in _from_source(state | forms, source, group, parameter.device).items():
        if not (isinstance(value, Tensor) and value.is_meta):
            _put(state, name, value)
            continue
        if not _are_alike(state.get(name), value):
            state[name] = torch.empty_like(value, device=parameter.device)
        dist.broadcast(state[name], group=group, group_src=source)
    if state:
        states[parameter] = state
