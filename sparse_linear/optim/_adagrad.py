"""Adagrad, with an accumulator for each element or for each row."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.optimizer import ParamsT

from sparse_linear._backends import trial
from sparse_linear._backends.arguments import Schedule, WeightAndMoments, slope
from sparse_linear._training.shards import group_of, sharded_dim
from sparse_linear.optim._by_torch import (
    OptimizerLikeTorchs,
    gradients_of,
    implementation,
    options_of,
    states_of,
)
from sparse_linear.optim._optimizer import Names
from sparse_linear.optim._options import UPDATES_DOC, Group, Updates, arguments_of, rate_of, sign_of
from sparse_linear.optim._state import is_by_parts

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

    def step(self, x: WeightAndMoments, gradient: Tensor) -> WeightAndMoments:
        assert x.second is not None
        gradient = slope(gradient, self.sign, x.weight, self.decay)
        sums = x.second + gradient * gradient
        direction = gradient / (sums.sqrt() + self.eps)
        return WeightAndMoments(x.weight - self.rate * direction, None, sums)


class RowwiseAdagradRule(AdagradRule):
    def step(self, x: WeightAndMoments, gradient: Tensor) -> WeightAndMoments:
        assert x.second is not None
        gradient = slope(gradient, self.sign, x.weight, self.decay)
        sums = x.second + gradient.square().mean(1).view_as(x.second)
        direction = gradient / (sums.view(-1, 1).sqrt() + self.eps)
        return WeightAndMoments(x.weight - self.rate * direction, None, sums)


class SplitRowsAdagradRule(RowwiseAdagradRule):
    """Each rank has a slice of every row, so they add up their squares: one number for each row."""

    has_no_kernel = True
    weight: Tensor  # the DTensor

    def step(self, x: WeightAndMoments, gradient: Tensor) -> WeightAndMoments:
        assert x.second is not None
        gradient = slope(gradient, self.sign, x.weight, self.decay)
        squares = gradient.square().sum(1)
        torch.distributed.all_reduce(squares, group=group_of(self.weight))
        sums = x.second + squares.view_as(x.second) / max(self.weight.shape[1:].numel(), 1)
        direction = gradient / (sums.view(-1, 1).sqrt() + self.eps)
        return WeightAndMoments(x.weight - self.rate * direction, None, sums)


trial.include(AdagradRule(0.1, 1, 0.1, 0.01), "second")
trial.include(RowwiseAdagradRule(0.1, 1, 0.1, 0.01), "second", is_rowwise=True)


class Adagrad(OptimizerLikeTorchs):
    __doc__ = f"""Adagrad for a model that has both dense and row-sparse gradients.

    It takes the arguments of `torch.optim.Adagrad`, except `differentiable=True`, and these.
    {UPDATES_DOC}
        rowwise: keep one accumulator for each row, `sum += mean(gradient ** 2)`, in place of one
            for each element. That nearly halves the memory of a wide table.

    Example:
        >>> layer = sl.SparseLinear(100_000, 16, sparse_grad=True)
        >>> optimizer = sl.optim.Adagrad(layer.parameters(), lr=0.1, rowwise=True)
        >>> layer(sl.one_hot([3, 7], 100_000)).sum().backward()
        >>> optimizer.step()
    """

    _FUSED_DEVICES = ("cpu",)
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
        super().__init__(torch.optim.Adagrad, **arguments_of(locals()))

    def share_memory(self) -> None:
        """Moves the accumulators to shared memory, for processes that train one shared model."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.is_complex():
                    self._prepare_state(group, parameter, None)
                else:
                    self._prepared(group, parameter, None)
                self.state[parameter]["sum"].share_memory_()

    def _moment_names(self, group: Group) -> Names:
        return None, "sum", None

    def _initial_moment(self, group: Group) -> float:
        return float(group["initial_accumulator_value"])

    def _schedule(self, group: Group, is_lazy: bool) -> Schedule:
        return Schedule(lr_decay=group["lr_decay"], eps=group["eps"])

    def _rule(self, group: Group, parameter: Tensor, step: int, is_lazy: bool) -> AdagradRule:
        rate, _, eps = self._schedule(group, is_lazy).at(rate_of(group), step)
        kind = RowwiseAdagradRule if self._is_rowwise(group, parameter) else AdagradRule
        rule = kind(rate, sign_of(group), float(group["weight_decay"]), eps)
        if kind is RowwiseAdagradRule and sharded_dim(parameter):
            rule = SplitRowsAdagradRule(*rule)
            rule.weight = parameter
        return rule

    def _is_rowwise(self, group: Group, parameter: Tensor) -> bool:
        return bool(group["rowwise"]) and parameter.dim() > 1

    def _check_state(self, group: Group, parameter: Tensor, gradient: Tensor) -> None:
        super()._check_state(group, parameter, gradient)
        if group["rowwise"] and is_by_parts(parameter) and sharded_dim(parameter) is None:
            raise ValueError(
                "rowwise=True takes a 16-bit DTensor only if it is sharded over a mesh of one "
                "dimension. Give this parameter a group with rowwise=False."
            )

    def _is_known_to_torch(self, group: Group) -> bool:
        return not group["rowwise"]

    def _call_torch(self, group: Group, parameters: list[Tensor], fused: bool | None) -> None:
        sums, steps = (states_of(self, parameters, name) for name in ("sum", "step"))
        tensors = (parameters, gradients_of(parameters), sums, steps)
        options = options_of(group, "lr_decay", "weight_decay", "eps")
        options |= implementation(group, parameters, fused)
        adagrad(*tensors, **options)
