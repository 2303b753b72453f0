"""Which parameters are `(in_features, out_features)`, where nn.Linear's are the transpose."""

import weakref
from typing import Any

# A parameter does not know its module, and a module's parameter may be replaced at any time.
in_by_out_layers: weakref.WeakSet[Any] = weakref.WeakSet()


def in_by_out_ids() -> set[int]:
    built = [layer for layer in list(in_by_out_layers) if "out_features" in vars(layer)]
    return {
        id(parameter)
        for layer in built
        for parameter in layer.parameters()
        if parameter.shape == (layer.in_features, layer.out_features)
    }
