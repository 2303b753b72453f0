"""What a SparseBatch has in common with a tensor, as far as models' first layers ask."""

import numbers
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from typing_extensions import Self

from sparse_linear._batch.dense import as_tensor
from sparse_linear._core.coordinates import flatten


class LikeATensor:
    __slots__ = ()
    __array_ufunc__ = None

    shape: torch.Size

    def __array__(self, *_: object, **__: object) -> NoReturn:
        """NumPy would otherwise take a batch for a nested list, and find it empty."""
        raise TypeError(
            "NumPy cannot work on a SparseBatch. Use its own methods, such as x.sum(dim), or "
            "convert it with x.to_scipy() or x.to_dense()."
        )

    def __array_function__(self, function: Callable[..., Any], *_: object) -> tuple[int, ...]:
        return tuple(self.shape) if function is np.shape else self.__array__()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        own = _FUNCTIONS.get(function)
        return NotImplemented if own is None else own(*args, **(kwargs or {}))

    def size(self, dim: int | None = None) -> Any:
        """The shape, or its number for `dim`."""
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    def float(self: Any) -> Any:
        """The batch with float32 values."""
        return self.to(torch.float32)

    def cpu(self: Any) -> Any:
        """The batch on the CPU."""
        return self.to("cpu")

    def cuda(self: Any, device: Any = None, non_blocking: bool = False) -> Any:
        """The batch on a GPU. `device` and `non_blocking` are as for `Tensor.cuda`."""
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def detach(self: Any) -> Any:
        """The batch with values that need no gradient."""
        return self.with_values(self.values.detach())

    def log1p(self: Any) -> Any:
        """`log(1 + x)`, after repeated columns are added up."""
        x = self if self._is_coalesced() else self.coalesce()
        return x._with_own_values(x.values.log1p())

    def __mul__(self, other: Any) -> Self:
        return _scaled(self, operator.mul, other)  # type: ignore[no-any-return]

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Self:
        return _scaled(self, operator.truediv, other)  # type: ignore[no-any-return]


def _scaled(x: Any, operation: Callable[..., Tensor], other: Any) -> Any:
    """Only stored entries change, so an empty row stays empty when it is divided by zero."""
    if isinstance(other, numbers.Real):
        number = int(other) if isinstance(other, numbers.Integral) else float(other)
        return x._with_own_values(operation(x.values, number))
    if not isinstance(other, Tensor | np.ndarray):
        return NotImplemented
    factors, x = as_tensor(other, "a factor"), x._without_spare_room()
    sizes = zip(reversed(factors.shape), reversed(x.shape), strict=False)
    if factors.dim() > x.dim() or any(got not in (1, wanted) for got, wanted in sizes):
        raise ValueError(
            f"factors of shape {tuple(factors.shape)} do not broadcast to {tuple(x.shape)}. For "
            "one for each row, pass factors[..., None]."
        )
    if factors.dim() > 0:
        axes = zip(x._coordinates()[-factors.dim() :], factors.shape, strict=True)
        places = flatten([axis * (size > 1) for axis, size in axes], factors.shape, like=x.indices)
        factors = factors.to(x.device).flatten().index_select(0, places)
    return x._with_own_values(operation(x.values, factors))


def _linear(input: Any, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out: Tensor = input @ weight.t()
    return out if bias is None else out + bias.to(out.dtype)


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    from sparse_linear._batch.operations import dropout  # which is built on this class

    if inplace:
        raise ValueError("a SparseBatch cannot be changed in place, so pass inplace=False")
    return dropout(input, p, training)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.dropout: _dropout,
    torch.log1p: LikeATensor.log1p,
}
