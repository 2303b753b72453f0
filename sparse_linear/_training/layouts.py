"""Which parameters are `(in_features, out_features)`, where nn.Linear's are the transpose."""

import weakref

from torch import nn

in_by_out_layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def in_by_out_ids() -> set[int]:
    """A layer's weight may be replaced or reparametrized, so this asks the layers each time."""
    layers = list(in_by_out_layers)
    return {id(p) for layer in layers for p in layer.parameters() if p.dim() == 2}
