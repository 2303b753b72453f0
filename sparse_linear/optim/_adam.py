"""Adam and AdamW."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from sparse_linear._core.arguments import WeightAndMoments, slope
from sparse_linear.optim._optimizer import Optimizer
from sparse_linear.optim._options import UPDATES_DOC, Group, Updates, params_and_defaults
from sparse_linear.optim._updaters import Names, Rules, Schedule

# Catching up flushes a denormal second moment to zero, so eps must dwarf its root.
_LEAST_EPS = 2e-17


class AdamRule(NamedTuple):
    rate: float
    sign: float
    decay: float
    shrink: float
    first_keep: float
    first_gain: float
    second_keep: float
    second_gain: float
    eps: float

    def has_drift(self) -> bool:
        return True

    def can_be_deferred(self) -> bool:
        is_smooth = self.second_keep > 0.5 and self.eps > _LEAST_EPS
        return is_smooth and self.decay == 0 and self.shrink > 0

    def step(self, x: WeightAndMoments, gradient: Tensor) -> WeightAndMoments:
        assert x.first is not None
        assert x.second is not None
        gradient = slope(gradient, self.sign, x.weight, self.decay)
        first = self.first_keep * x.first + self.first_gain * gradient
        second = self.second_keep * x.second + self.second_gain * gradient * gradient
        largest = second if x.largest is None else torch.maximum(x.largest, second)
        weight = self.shrink * x.weight - self.rate * (first / (largest.sqrt() + self.eps))
        return WeightAndMoments(weight, first, second, largest)


class _Adam(Optimizer):
    _FUSED_DEVICES = ("cpu", "cuda")
    _TORCH_OPTIONS = ("weight_decay", "eps", "amsgrad", "decoupled_weight_decay")

    def _moment_names(self, group: Group) -> Names:
        return "exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group["amsgrad"] else None

    def _rules(self, group: Group) -> Rules:
        beta1, beta2 = map(float, group["betas"])
        decays = float(group["weight_decay"]), 0.0
        decoupled, decay = decays if group["decoupled_weight_decay"] else reversed(decays)
        schedule = Schedule(0.0, beta1, beta2, decoupled, group["eps"])
        sign = -1.0 if group["maximize"] else 1.0

        def at(lr: float, step: int, is_lazy: bool, is_rowwise: bool) -> AdamRule:
            rate, shrink, eps = schedule.at(lr, step)
            eps = schedule.eps if is_lazy else eps  # SparseAdam adds it before the bias correction
            return AdamRule(rate, sign, decay, shrink, beta1, 1 - beta1, beta2, 1 - beta2, eps)

        return Rules(group, at, schedule)

    def _step_by_torch(self, group: Group, lists: list[Any], **options: Any) -> None:
        options["beta1"], options["beta2"] = map(float, group["betas"])
        options["has_complex"] = any(map(torch.is_complex, lists[0]))
        adam(*lists, **options)


class Adam(_Adam):
    __doc__ = f"""Adam for a model that has both dense and row-sparse gradients.

    It takes the arguments of `torch.optim.Adam`, except `differentiable=True`, and these.
    {UPDATES_DOC}

    Example:
        >>> layer = sl.SparseLinear(100_000, 16)
        >>> optimizer = sl.optim.Adam(layer.parameters(), updates="lazy")
        >>> layer(sl.one_hot([3, 7], 100_000)).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        updates: Updates = "dense",
    ) -> None:
        super().__init__(*params_and_defaults(torch.optim.Adam, locals()))


class AdamW(_Adam):
    __doc__ = f"""AdamW for a model that has both dense and row-sparse gradients.

    It takes the arguments of `torch.optim.AdamW`, except `differentiable=True`, and these.
    {UPDATES_DOC}

    Example:
        >>> layer = sl.SparseLinear(100_000, 16)
        >>> optimizer = sl.optim.AdamW(layer.parameters(), lr=3e-3, updates="deferred")
        >>> layer(sl.one_hot([3, 7], 100_000)).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        updates: Updates = "dense",
    ) -> None:
        super().__init__(*params_and_defaults(torch.optim.AdamW, locals()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True  # even after loading Adam's state
