"""When a step's drift can be put off, and when that pays."""

import gc
import weakref

import torch
from torch import Tensor, nn

from sparse_linear._backends.arguments import Rule, WeightAndMoments
from sparse_linear._layer import SparseLinear

# Costs in bytes of a full pass, measured on a CPU. A deferred row is visited twice, out of order.
_COST_OF_A_STEP = 512 << 10
_COST_OF_A_ROW = 384
_COST_OF_A_BYTE = 2.5
_LEAST_EPS = 1e-20


class Owners:
    """Finds the parameters that a SparseLinear holds as its weight, and no other module holds.

    Another module, such as a tied nn.Embedding, would read stale rows. A parameter does not know
    its modules, and copying or unpickling runs no hook, so this asks the garbage collector.
    """

    def __init__(self) -> None:
        ours, others = {}, set()
        for module in gc.get_objects():
            if issubclass(type(module), nn.Module):
                for name, parameter in _parameters_of(module).items():
                    if isinstance(module, SparseLinear) and name == "weight":
                        ours[id(parameter)] = weakref.ref(module)
                    else:
                        others.add(id(parameter))
        self._layers = {key: layer for key, layer in ours.items() if key not in others}

    def is_only_our_weight(self, parameter: Tensor) -> bool:
        reference = self._layers.get(id(parameter))
        layer = reference() if reference else None
        # Pruning and parametrization move it to another name, and read all of it.
        return layer is not None and _parameters_of(layer).get("weight") is parameter


def _parameters_of(module: nn.Module) -> dict[str, Tensor]:
    """It may be only half built."""
    parameters: dict[str, Tensor] = vars(module).get("_parameters", {})
    return parameters


def has_no_drift(tensors: WeightAndMoments, rule: Rule) -> bool:
    """Whether the step leaves a row without a gradient exactly as it is."""
    is_still = rule.decay == 0 and rule.shrink == 1 and tensors.first is None
    return is_still and (
        tensors.second is None or (rule.second_keep == 1 and rule.eps > _LEAST_EPS)
    )


def can_defer(tensors: WeightAndMoments, rule: Rule) -> bool:
    """Whether the history can follow this step."""
    weight = tensors.weight
    if weight.dtype not in (torch.float32, torch.float64) or not _has_its_own_memory(weight):
        return False
    if tensors.second is None:
        return True
    is_plain_adam = tensors.first is not None and tensors.largest is None and rule.decay == 0
    return is_plain_adam and rule.shrink > 0 and rule.second_keep > 0.5 and rule.eps > _LEAST_EPS


def pays(weight: Tensor, touched: int, is_deferring: bool) -> bool:
    row_bytes = weight.shape[1] * weight.element_size()
    cost = _COST_OF_A_STEP + touched * (_COST_OF_A_ROW + _COST_OF_A_BYTE * row_bytes)
    # To stop deferring takes a pass of its own.
    return cost < weight.nbytes * (1.5 if is_deferring else 1)


def _has_its_own_memory(weight: Tensor) -> bool:
    storage = weight.untyped_storage()
    return storage.nbytes() == weight.nbytes and not (weight.is_cpu and storage.is_shared())
