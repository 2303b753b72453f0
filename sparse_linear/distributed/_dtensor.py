"""A weight that is divided among ranks, as a DTensor, and its row-sparse gradient."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only  # until pytrees are public

from sparse_linear._core.private import no_torch_function, wrapper_subclass
from sparse_linear._ops.gradient import FactoredGradient
from sparse_linear.distributed._private import dtensor_around, is_dtensor, local_tensor

_aten = torch.ops.aten
_NORM = _aten.linalg_vector_norm.default
_UNSCALE = _aten._amp_foreach_non_finite_check_and_unscale_.default
_KEEP_ROWS = {getattr(_aten, name).default for name in ("detach", "clone", "zero_", "_to_copy")}
_SCALINGS = {
    getattr(getattr(_aten, name), overload)
    for name in ("mul", "mul_", "div", "div_")
    for overload in ("Tensor", "Scalar")
}


def sharded_dim(tensor: Any) -> int | None:
    """The dimension along which it is cut, if it is a DTensor on a mesh of one dimension."""
    if not (is_dtensor(tensor) or isinstance(tensor, ShardGradient)) or len(tensor.placements) != 1:
        return None
    (placement,) = tensor.placements
    return placement.dim if type(placement).__name__ == "Shard" else None


def local_of(tensor: Tensor) -> Tensor:
    """This rank's part, which is all of an ordinary tensor."""
    if isinstance(tensor, ShardGradient):
        return tensor.local
    return local_tensor(tensor) if is_dtensor(tensor) else tensor


def group_of(tensor: Any) -> dist.ProcessGroup:
    return tensor.device_mesh.get_group()  # type: ignore[no-any-return]


def part_sizes(size: int, ranks: int) -> list[int]:
    """As DTensor cuts a dimension. The last ranks may get less, or nothing."""
    most = -(-size // ranks)
    return [min(max(size - rank * most, 0), most) for rank in range(ranks)]


def spread_like(weight: Any, local: Tensor) -> Tensor:
    """For this rank's part of a tensor of the weight's shape, or of one with a number a row."""
    from torch.distributed.tensor import Replicate

    placements = tuple(
        Replicate() if getattr(placement, "dim", -1) >= local.dim() else placement
        for placement in weight.placements
    )
    return dtensor_around(local, weight.device_mesh, placements, weight.shape[: local.dim()])


def gradient_for(weight: Tensor, local: Tensor) -> Tensor:
    has_some_rows = local.is_sparse or type(local) is FactoredGradient
    return ShardGradient(weight, local) if has_some_rows else spread_like(weight, local)


def norm_over_ranks(gradient: Any, own: Tensor, order: float) -> Tensor:
    group = group_of(gradient)
    of_ranks = own.new_empty(group.size())
    dist.all_gather(list(of_ranks.split(1)), own[None], group)
    sizes = part_sizes(gradient.shape[sharded_dim(gradient)], group.size())
    held = of_ranks[: max(sum(size > 0 for size in sizes), 1)]
    return held.sum() if order == 0 else torch.linalg.vector_norm(held, order)


class ShardGradient(Tensor):
    """The gradient of a sharded weight, where `to_local()` is a factored or a COO tensor.

    Autograd cannot accumulate a sparse DTensor. This stays sparse when it is added up, scaled or
    zeroed, and anything else reads it as the dense DTensor that it stands for.
    """

    __torch_function__ = no_torch_function

    local: Tensor
    device_mesh: Any
    placements: tuple[Any, ...]

    def __new__(cls, like: Any, local: Tensor) -> "ShardGradient":
        gradient = wrapper_subclass(cls, like.shape, dtype=local.dtype, device=local.device)
        gradient.local = local
        gradient.device_mesh, gradient.placements = like.device_mesh, like.placements
        return gradient

    def to_local(self) -> Tensor:
        return self.local

    def to_dense(self) -> Any:  # type: ignore[override]
        if isinstance(self.local, FactoredGradient):
            return spread_like(self, self.local.written_out())
        return spread_like(self, self.local.to_dense())

    def full_tensor(self) -> Tensor:
        return self.to_dense().full_tensor()  # type: ignore[no-any-return]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardGradient(shape={tuple(self.shape)}, {self.placements}, local={self.local})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        is_in_place = function.__name__.partition(".")[0].endswith("_")
        if function is _NORM and len(args) <= 2 and not _has_coo(first):  # PyTorch's clipping
            own = function(first.local, *args[1:], **kwargs)
            return norm_over_ranks(first, own, args[1] if args[1:] else 2)
        if function is _UNSCALE and not _has_coo(first):  # GradScaler's search for infinities
            function([local_of(gradient) for gradient in first], *args[1:])
            group = next(group_of(each) for each in first if isinstance(each, cls))
            dist.all_reduce(args[1], dist.ReduceOp.MAX, group)
            return None
        if not (isinstance(first, cls) and _stays_sparse(function, args)):
            if (is_in_place and _has_coo(first)) or _has_coo(kwargs.get("out")):
                raise TypeError(
                    f"{function} cannot change the sparse gradient of a sharded weight. Use the "
                    "optimizers and the clipping of sl.optim, or sparse_grad=False."
                )
            args, kwargs = tree_map_only(cls, cls.to_dense, (args, kwargs))
            return function(*args, **kwargs)
        if function is _aten.new_empty_strided.default:  # with copy_, this is autograd's clone
            local = first.local
            return cls(first, torch.zeros_like(local) if local.is_sparse else local.clone().zero_())
        parts = [part.local if isinstance(part, cls) else part for part in args]
        adds_to_coo = function in (_aten.add.Tensor, _aten.add_.Tensor) and first.local.is_sparse
        local = _sum(*parts, **kwargs) if adds_to_coo else function(*parts, **kwargs)
        if not is_in_place:
            return cls(first, local)
        first.local = local
        return first


def _stays_sparse(function: Any, args: Any) -> bool:
    if function in (_aten.add.Tensor, _aten.add_.Tensor, _aten.copy_.default):
        return isinstance(args[1], ShardGradient) and args[1].placements == args[0].placements
    if function in _SCALINGS:
        return not isinstance(args[1], Tensor) or (type(args[1]) is Tensor and args[1].dim() == 0)
    if function is _aten.new_empty_strided.default:
        return bool(tuple(args[1]) == args[0].shape)
    return function in _KEEP_ROWS or (function is _aten.clamp_.default and not _has_coo(args[0]))


def _has_coo(argument: object) -> bool:
    items = argument if isinstance(argument, list | tuple) else [argument]
    return any(isinstance(item, ShardGradient) and item.local.is_sparse for item in items)


def _sum(first: Tensor, second: Tensor, **options: Any) -> Tensor:
    if not second.is_sparse:
        return torch.add(first, second, **options)
    wide = torch.promote_types(first.dtype, torch.float32)  # the CPU cannot add sparse halves
    return torch.add(first.to(wide), second.to(wide), **options).to(first.dtype)
