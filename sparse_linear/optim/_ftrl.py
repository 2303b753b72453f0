"""FTRL-Proximal."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sparse_linear._backends import trial
from sparse_linear._backends.arguments import WeightAndMoments
from sparse_linear.optim._optimizer import Names, Optimizer
from sparse_linear.optim._options import Group

_LEAST_RATE = 1e-20  # quotients by it must fit float32


class FtrlRule(NamedTuple):
    rate: float
    beta: float
    l1: float
    l2: float
    has_new_options: bool

    def has_drift(self) -> bool:
        """A weight is a function of its z, its n and the options, and of nothing else."""
        return self.has_new_options

    def can_be_deferred(self) -> bool:
        return False

    def step(self, x: WeightAndMoments, gradient: Tensor) -> WeightAndMoments:
        assert x.first is not None
        assert x.second is not None
        n = x.second + gradient * gradient
        growth = torch.where(n > 0, gradient * gradient / (n.sqrt() + x.second.sqrt()), 0)
        z = x.first + gradient - growth / self.rate * x.weight
        stiffness = (self.beta + n.sqrt()) / self.rate + self.l2
        excess = z.clamp(-self.l1, self.l1) - z
        return WeightAndMoments(torch.where(stiffness == 0, 0, excess / stiffness), z, n)


trial.include(FtrlRule(0.1, 1, 0.5, 0.1, True), "first", "second")


class FTRL(Optimizer):
    """FTRL-Proximal (McMahan et al. 2013), for dense and row-sparse gradients.

    For each element `w` with gradient `g`:

        z += g - (sqrt(n + g ** 2) - sqrt(n)) / lr * w
        n += g ** 2
        w = 0 if abs(z) <= l1 else (sign(z) * l1 - z) / ((beta + sqrt(n)) / lr + l2)

    So an element that has had no gradient is zero after the first step, whatever it started as.
    That step, and one after a change of options, pass over all rows. Others cost only touched rows.

    Args:
        params: the parameters, or groups of them, as for any optimizer.
        lr: the paper's alpha. It must be at least 1e-20.
        beta: keeps the first steps of an element small.
        l1: an element is exactly zero until its `z`, about the sum of its gradients, passes this.
        l2: the strength of an L2 penalty.

    Example:
        >>> layer = sl.SparseLinear(1_000_000, 1, sparse_grad=True)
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
            self._check_options(group)

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        if group.get("capturable"):
            raise ValueError("capturable=True is not supported by FTRL. Step it between replays.")
        if not group["lr"] >= _LEAST_RATE:
            raise ValueError(
                f"FTRL divides by lr, so it must be at least {_LEAST_RATE}, but is {group['lr']}"
            )

    def _moment_names(self, group: Group) -> Names:
        return "z", "n", None

    def _rule(self, group: Group, parameter: Tensor, step: int, is_lazy: bool) -> FtrlRule:
        options = (float(group["lr"]), float(group["beta"]), float(group["l1"]), float(group["l2"]))
        return FtrlRule(*options, self.state[parameter].get("options") != options)

    def _after_update(self, parameter: Tensor, rule: FtrlRule) -> None:
        if rule.has_new_options:
            self.state[parameter]["options"] = rule[:4]
