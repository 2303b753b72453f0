"""How a batch behaves in the hands of libraries that do not know it."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

# The parts of PyTorch Geometric that pick out the nodes and edges of one graph.
_SUBSETTERS = {
    f"torch_geometric.{name}"
    for name in ("data.storage", "utils._select", "utils.mask", "loader.utils")
}


class Guest:
    __slots__ = ()

    shape: torch.Size

    # NumPy would otherwise take a batch for a nested list, and find it empty.
    __array_ufunc__ = None

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "NumPy cannot work on a SparseBatch. Use its own methods, such as x.sum(dim), or "
            "convert it with x.to_scipy() or x.to_dense()."
        )

    def __array_function__(self, function: Callable[..., Any], *_: object) -> tuple[int, ...]:
        return tuple(self.shape) if function is np.shape else self.__array__()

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
