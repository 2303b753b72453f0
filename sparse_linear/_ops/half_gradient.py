"""Sparse float16 gradients that autograd can add up on the CPU, where PyTorch has no such sum."""

from typing import Any

import torch
from torch import Tensor

from sparse_linear._core.private import Function, dispatch_ignored, no_torch_function, with_class

_aten = torch.ops.aten


def summable(gradient: Tensor) -> Tensor:
    """The same gradient. What autograd leaves in `.grad` is a plain tensor."""
    if gradient.dtype == torch.float16 and gradient.is_cpu:
        return _MakeSummable.apply(gradient)
    return gradient


class _HalfGradient(Tensor):
    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with dispatch_ignored():
            is_sum = function in (_aten.add.Tensor, _aten.add_.Tensor)
            if not (is_sum and all(isinstance(x, Tensor) and x.is_sparse for x in args)):
                return function(*args, **(kwargs or {}))
            first, second = args
            total = torch.add(_widened(first), _widened(second), **(kwargs or {}))
            if function is _aten.add_.Tensor:
                return first.copy_(total.to(first.dtype))
            total = total.to(torch.promote_types(first.dtype, second.dtype))
        return with_class(cls, total)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class _MakeSummable(Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor) -> Tensor:
        return with_class(_HalfGradient, gradient)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream
