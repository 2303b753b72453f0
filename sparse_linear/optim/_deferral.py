"""When a step's drift can be put off, and when that pays."""

import gc

import torch
from torch import Tensor, nn

from sparse_linear._layer import SparseLinear
from sparse_linear._update import Rule, Trained

# Costs in bytes of a full pass, measured on a CPU. A deferred row is visited twice, out of order.
_COST_OF_A_STEP = 512 << 10
_COST_OF_A_ROW = 384
_COST_OF_A_BYTE = 2.5
_LEAST_EPS = 1e-20


def weights_read_only_by_our_layers() -> set[int]:
    """The ids of the parameters that SparseLinear layers hold and no other module does.

    Another module, such as a tied nn.Embedding, would read stale rows. A parameter does not know
    its modules, and copying or unpickling runs no hook, so this asks the garbage collector.
    """
    ours: set[int] = set()
    others: set[int] = set()
    for module in gc.get_objects():
        if issubclass(type(module), nn.Module):
            for name, parameter in vars(module).get("_parameters", {}).items():
                is_ours = isinstance(module, SparseLinear) and name == "weight"
                (ours if is_ours else others).add(id(parameter))
    return ours - others


def has_no_drift(trained: Trained, rule: Rule) -> bool:
    """Whether the step leaves a row without a gradient exactly as it is."""
    is_still = rule.decay == 0 and rule.shrink == 1 and trained.first is None
    return is_still and (
        trained.second is None or (rule.second_keep == 1 and rule.eps > _LEAST_EPS)
    )


def can_defer(trained: Trained, rule: Rule) -> bool:
    """Whether csrc/core/history.h can follow this step, for a weight that it alone occupies."""
    weight = trained.weight
    if weight.dtype not in (torch.float32, torch.float64) or not _has_its_own_memory(weight):
        return False
    if trained.second is None:
        return True
    is_plain_adam = trained.first is not None and trained.largest is None and rule.decay == 0
    return is_plain_adam and rule.shrink > 0 and rule.second_keep > 0.5 and rule.eps > _LEAST_EPS


def pays(weight: Tensor, touched: int, is_deferring: bool) -> bool:
    row_bytes = weight.shape[1] * weight.element_size()
    cost = _COST_OF_A_STEP + touched * (_COST_OF_A_ROW + _COST_OF_A_BYTE * row_bytes)
    # To stop deferring takes a pass of its own.
    return cost < weight.nbytes * (1.5 if is_deferring else 1)


def _has_its_own_memory(weight: Tensor) -> bool:
    storage = weight.untyped_storage()
    return storage.nbytes() == weight.nbytes and not (weight.is_cpu and storage.is_shared())
