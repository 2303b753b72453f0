"""In IREE 3.14, two scatters into zeros of one size give wrong sums, as if they shared a buffer."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SCATTERS = (Tensor.index_add, Tensor.scatter_add, Tensor.scatter_reduce)


class ScattersApart(TorchFunctionMode):
    """Gives each scatter along the first dimension a target with a size of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._spare_rows = itertools.count(4, 4)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.nonzero and args[0].dim() == 1 and not kwargs:
            with self:  # torch-mlir's own has a scatter inside
                return _true_places(args[0] != 0)[:, None]
        if function not in _SCATTERS or args[1:2] != (0,):
            return function(*args, **(kwargs or {}))
        target = args[0]
        padding = (0, 0) * (target.dim() - 1) + (0, next(self._spare_rows))
        larger = torch.nn.functional.pad(target, padding)
        return function(larger, *args[1:], **(kwargs or {}))[: target.shape[0]]


def _true_places(mask: Tensor) -> Tensor:
    ones, numbers = mask.long(), torch.arange(mask.shape[0], device=mask.device)
    places = torch.zeros_like(numbers).scatter_add(0, ones.cumsum(0) - ones, numbers * ones)
    count = ones.sum().item()
    torch.sym_constrain_range_for_size(count)
    return places.index_select(0, torch.arange(count, device=mask.device))
