"""FTRL-Proximal, as a step from the weight.

The paper computes each weight from a sum z and from the options, so that new options move every
weight, and weights that were loaded are lost. But z is `pull - weight / pace`, where `pull` is z
clamped to within l1 of zero. Keeping only `pull` gives the paper's steps without either fault.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sparse_linear._core.arguments import WeightAndMoments
from sparse_linear.optim._optimizer import Optimizer
from sparse_linear.optim._options import Group
from sparse_linear.optim._updaters import Names, Rules, Schedule


class FtrlRule(NamedTuple):
    rate: float
    beta: float
    l1: float
    l2: float
    negligible: float  # a weight of at most this size counts as zero

    def has_drift(self) -> bool:
        return self.negligible > 0

    def can_be_deferred(self) -> bool:
        return False

    def step(self, x: WeightAndMoments, gradient: Tensor) -> WeightAndMoments:
        assert x.first is not None
        assert x.second is not None
        l1, square = self.l1, gradient * gradient
        weight = torch.where(x.weight.abs() <= self.negligible, 0, x.weight)
        pull = torch.where(weight == 0, x.first.clamp(-l1, l1), -l1 * weight.sign())
        n = x.second + square
        pace = self.rate / (self.beta + n.sqrt() + self.rate * self.l2)
        if_positive = weight - pace * (pull + l1 + gradient)
        if_negative = weight - pace * (pull - l1 + gradient)
        moved = torch.maximum(if_positive, if_negative.clamp(max=0))
        z = pull + gradient - torch.where(weight == 0, 0, weight / pace)
        is_still = square == 0
        pull = torch.where(is_still, x.first, z.clamp(-l1, l1))
        return WeightAndMoments(torch.where(is_still, weight, moved), pull, n)


class FTRL(Optimizer):
    """FTRL-Proximal (McMahan et al. 2013), for dense and row-sparse gradients.

    From weights of zero, and with constant options, each element `w` with gradient `g` follows:

        z += g - (sqrt(n + g ** 2) - sqrt(n)) / lr * w
        n += g ** 2
        w = 0 if abs(z) <= l1 else (sign(z) * l1 - z) / ((beta + sqrt(n)) / lr + l2)

    Every step starts from the weights as they are, and a change of options moves none of them.
    The first step sets to zero those within `lr * l1 / max(beta, 1)` of it, such as a wide layer's
    random start. Later steps visit only the touched rows.

    Args:
        params: the parameters, or groups of them, as for any optimizer.
        lr: the paper's alpha.
        beta: keeps the first steps of an element small.
        l1: an element stays exactly zero until the sum of its gradients passes this.
        l2: the strength of an L2 penalty.

    Example:
        >>> layer = sl.SparseLinear(1_000_000, 1)
        >>> optimizer = sl.optim.FTRL(layer.parameters(), lr=0.1, l1=1.0)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.1,
        beta: float = 1.0,
        l1: float = 0.0,
        l2: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "beta": beta, "l1": l1, "l2": l2, "updates": "dense"})
        for group in self.param_groups:
            self._checked(group)

    def _moment_names(self, group: Group) -> Names:
        return "z", "n", None

    def _rules(self, group: Group) -> Rules:
        if group.get("capturable"):
            raise ValueError("capturable=True is not supported by FTRL. Step it between replays.")
        beta, l1, l2 = (float(group[name]) for name in ("beta", "l1", "l2"))

        def at(lr: float, step: int, *_: bool) -> FtrlRule:
            return FtrlRule(lr, beta, l1, l2, lr * l1 / max(beta, 1) if step == 1 else 0.0)

        return Rules(group, at, Schedule())
