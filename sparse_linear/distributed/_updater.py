"""Steps and clipping for a DTensor: each rank's part is handled as an ordinary tensor."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparse_linear._core.arguments import Gradient
from sparse_linear._core.reference import Kernels
from sparse_linear._core.slots import settle
from sparse_linear.distributed._dtensor import (
    group_of,
    local_of,
    norm_over_ranks,
    sharded_dim,
    spread_like,
)
from sparse_linear.distributed._private import is_dtensor
from sparse_linear.optim._adagrad import RowwiseAdagradRule
from sparse_linear.optim._clip import StoredValues
from sparse_linear.optim._updaters import (
    HALVES,
    Held,
    ParameterUpdater,
    Queue,
    Request,
    Rules,
    make_updater,
)


def sharded_updater(request: Request) -> "ShardedUpdater | None":
    """Other DTensors go to torch.optim, which would keep 16-bit moments in 16 bits."""
    weight = request.parameter
    if not is_dtensor(weight) or weight.is_complex():
        return None
    is_sharded = sharded_dim(weight) is not None
    return ShardedUpdater(request) if is_sharded or weight.dtype in HALVES else None


class ShardedUpdater(ParameterUpdater):
    def __init__(self, request: Request) -> None:
        weight, self.settings = request.parameter, request.settings
        if self.settings.is_rowwise and sharded_dim(weight) is None:
            raise ValueError(
                "rowwise=True takes a 16-bit DTensor only if it is sharded over a mesh of one "
                "dimension. Give this parameter a group with rowwise=False."
            )
        parts = {name: local_of(value) for name, value in request.state.items()}
        for part in (local_of(weight), *parts.values()):
            settle(part, "another optimizer's step")
        state = dict(parts)
        local = request._replace(parameter=local_of(weight), state=state, gradient=None)
        inner: Any = make_updater(local._replace(needs_kernels=True))
        self._part = inner
        for name, part in state.items():
            if part is not parts.get(name):
                request.state[name] = part if name == "step" else spread_like(weight, part)
        if self.settings.is_rowwise and sharded_dim(weight):
            self._part.kernels = _SplitRows(weight)
        for name in ("memory_of", "current_rows", "lend_rows", "settle", "pending_steps"):
            setattr(self, name, getattr(self._part, name))

    def checked(self, held: Held, gradient: Any) -> Any:
        if getattr(gradient, "placements", None) is None:
            raise TypeError("a sharded parameter has a gradient that is not a DTensor")
        if gradient.placements != held[0].placements:
            gradient = gradient.redistribute(placements=held[0].placements)
        return self._part.checked(tuple(map(local_of, held)), local_of(gradient))

    def apply(
        self, held: Held, gradient: Any, rules: Rules, queue: Queue, wrappers: Held = ()
    ) -> str | None:
        wrappers = tuple(filter(is_dtensor, held[:4]))
        parts = tuple(map(local_of, held))
        return self._part.apply(parts, gradient, rules, None, wrappers)  # type: ignore[no-any-return]


class _SplitRowsRule(RowwiseAdagradRule):
    """Each rank has a slice of every row, so they add up their squares: one number for each row."""

    group: dist.ProcessGroup
    width: int

    def squares(self, gradient: Tensor) -> Tensor:
        squares = gradient.square().sum(1, keepdim=True)
        dist.all_reduce(squares, group=self.group)
        return squares / max(self.width, 1)


class _SplitRows(Kernels):
    def __init__(self, weight: Tensor) -> None:
        self._group, self._width = group_of(weight), weight.shape[1:].numel()

    def update(self, parts: tuple[Any, ...], gradient: Gradient, rule: Any, *rest: Any) -> bool:
        rule = _SplitRowsRule(*rule)
        rule.group, rule.width = self._group, self._width
        return super().update(parts, gradient, rule, *rest)


def values_of_shard(parameter: Any, trained: list[Tensor]) -> StoredValues | None:
    """PyTorch clips DTensors by themselves, as under FSDP2, but not beside other tensors."""
    if sharded_dim(parameter.grad) is None or all(is_dtensor(other.grad) for other in trained):
        return None
    return _ShardValues(parameter, local_of(parameter.grad))


class _ShardValues(StoredValues):
    def terms_of_norm(self, norm_type: float) -> list[Tensor]:
        shard: Any = self.parameter.grad
        own = torch.nn.utils.get_total_norm(super().terms_of_norm(norm_type), norm_type)
        total = norm_over_ranks(shard, own.to(self.values.real), norm_type)
        return [total] if shard.numel() > 0 else []

    def replace(self, gradient: Tensor) -> None:
        self.parameter.grad.local = gradient  # type: ignore[union-attr]
