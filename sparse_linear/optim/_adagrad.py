"""Adagrad, with an accumulator for each element or for each row."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.optimizer import ParamsT

from sparse_linear._core.arguments import WeightAndMoments, slope
from sparse_linear.optim._optimizer import Optimizer
from sparse_linear.optim._options import UPDATES_DOC, Group, Updates, params_and_defaults
from sparse_linear.optim._updaters import Names, Rules, Schedule

_LEAST_EPS = 1e-20  # float32 may round a smaller one to zero, and 0 / 0 is a change


class AdagradRule(NamedTuple):
    rate: float
    sign: float
    decay: float
    eps: float

    def has_drift(self) -> bool:
        return self.decay != 0 or self.eps <= _LEAST_EPS

    def can_be_deferred(self) -> bool:
        return False

    def squares(self, gradient: Tensor) -> Tensor:
        """What each accumulator gains."""
        return gradient * gradient

    def step(self, x: WeightAndMoments, gradient: Tensor) -> WeightAndMoments:
        assert x.second is not None
        gradient = slope(gradient, self.sign, x.weight, self.decay)
        squares = self.squares(gradient)
        sums = x.second.view_as(squares) + squares
        direction = gradient / (sums.sqrt() + self.eps)
        return WeightAndMoments(x.weight - self.rate * direction, None, sums.view_as(x.second))


class RowwiseAdagradRule(AdagradRule):
    def squares(self, gradient: Tensor) -> Tensor:
        return gradient.square().mean(1, keepdim=True)


class Adagrad(Optimizer):
    __doc__ = f"""Adagrad for a model that has both dense and row-sparse gradients.

    It takes the arguments of `torch.optim.Adagrad`, except `differentiable=True`, and these.
    {UPDATES_DOC}
        rowwise: keep one accumulator for each row, `sum += mean(gradient ** 2)`, in place of one
            for each element. That nearly halves the memory of a wide table.

    Example:
        >>> layer = sl.SparseLinear(100_000, 16)
        >>> optimizer = sl.optim.Adagrad(layer.parameters(), lr=0.1, rowwise=True)
        >>> layer(sl.one_hot([3, 7], 100_000)).sum().backward()
        >>> optimizer.step()
    """

    _FUSED_DEVICES = ("cpu",)
    _TORCH_OPTIONS = ("lr_decay", "weight_decay", "eps")
    _OWN_OPTIONS = ("capturable", "rowwise")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        updates: Updates = "dense",
        rowwise: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(*params_and_defaults(torch.optim.Adagrad, locals()))

    def share_memory(self) -> None:
        """Moves the accumulators to shared memory, for processes that train one shared model."""
        self._make_state(self._parameters())
        for parameter in self._parameters():
            self.state[parameter]["sum"].share_memory_()

    def _moment_names(self, group: Group) -> Names:
        return None, "sum", None

    def _rules(self, group: Group) -> Rules:
        schedule = Schedule(lr_decay=group["lr_decay"], eps=group["eps"])
        sign, decay = -1.0 if group["maximize"] else 1.0, float(group["weight_decay"])

        def at(lr: float, step: int, is_lazy: bool, is_rowwise: bool) -> AdagradRule:
            rate, _, eps = schedule.at(lr, step)
            return (RowwiseAdagradRule if is_rowwise else AdagradRule)(rate, sign, decay, eps)

        return Rules(group, at, schedule, need_count=schedule.lr_decay != 0)

    def _step_by_torch(self, group: Group, lists: list[Any], **options: Any) -> None:
        parameters, gradients, _, sums, _, steps = lists
        options["has_complex"] = any(map(torch.is_complex, parameters))
        adagrad(parameters, gradients, sums, steps, **options)
