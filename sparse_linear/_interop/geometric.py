"""A batch as PyTorch Geometric's node features, until a version after 2.7 lets one add a type."""

import sys
from typing import Any

from sparse_linear._batch.tensor_methods import LikeATensor

# The parts of PyTorch Geometric that pick out the nodes and edges of one graph.
_SUBSETTERS = {
    f"torch_geometric.{name}"
    for name in ("data.storage", "utils._select", "utils.mask", "loader.utils")
}


class NodeFeatures(LikeATensor):
    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """PyTorch Geometric subsets a fixed list of types, and leaves any other whole, in silence.

        It has no way to add one, so to its `isinstance` a batch passes for the one that has rows
        and is indexed as a batch is.
        """
        if "torch_geometric" in sys.modules:
            asker = sys._getframe(1).f_globals
            if asker.get("__name__") in _SUBSETTERS:
                return asker.get("TensorFrame", type(self))
        return type(self)

    @property
    def num_rows(self) -> int:
        """`shape[0]`, as PyTorch Geometric asks for it."""
        return self.shape[0]

    @property
    def num_cols(self) -> int:
        """`shape[-1]`, as PyTorch Geometric asks for it."""
        return self.shape[-1]
