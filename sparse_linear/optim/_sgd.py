"""SGD, with momentum or without."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from sparse_linear._core.arguments import WeightAndMoments, slope
from sparse_linear.optim._optimizer import Optimizer
from sparse_linear.optim._options import UPDATES_DOC, Group, Updates, params_and_defaults
from sparse_linear.optim._updaters import Names, Rules, Schedule, State


class SgdRule(NamedTuple):
    rate: float
    sign: float
    decay: float
    momentum: float
    gain: float
    nesterov: bool

    def has_drift(self) -> bool:
        return self.decay != 0 or self.momentum != 0

    def can_be_deferred(self) -> bool:
        return self.has_drift()

    def step(self, x: WeightAndMoments, gradient: Tensor) -> WeightAndMoments:
        gradient = slope(gradient, self.sign, x.weight, self.decay)
        first = gradient if x.first is None else self.momentum * x.first + self.gain * gradient
        direction = gradient + self.momentum * first if self.nesterov else first
        return WeightAndMoments(x.weight - self.rate * direction, first)


class SGD(Optimizer):
    __doc__ = f"""SGD for a model that has both dense and row-sparse gradients.

    It takes the arguments of `torch.optim.SGD`, except `differentiable=True`, and these.
    {UPDATES_DOC}

    Example:
        >>> layer = sl.SparseLinear(100_000, 16)
        >>> optimizer = sl.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9, updates="deferred")
        >>> layer(sl.one_hot([3, 7], 100_000)).sum().backward()
        >>> optimizer.step()
    """

    _COUNTS_STEPS = False
    _FUSED_DEVICES = ("cpu", "cuda")
    _TORCH_OPTIONS = ("momentum", "dampening", "weight_decay", "nesterov")
    _OWN_OPTIONS = ("capturable",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        updates: Updates = "dense",
        capturable: bool = False,
    ) -> None:
        super().__init__(*params_and_defaults(torch.optim.SGD, locals()))

    def _moment_names(self, group: Group) -> Names:
        return "momentum_buffer" if group["momentum"] != 0 else None, None, None

    def _check_complete(self, state: State, names: Iterable[str | None]) -> None:
        """Momentum can start at any step, so only another optimizer's state is refused."""
        others = [key for key, value in state.items() if key != "step" and torch.is_tensor(value)]
        if others and "momentum_buffer" not in state:
            raise ValueError(
                f"a parameter's state has {others}, but SGD keeps only a momentum_buffer. Load it "
                "into the kind of optimizer that saved it."
            )

    def _rules(self, group: Group) -> Rules:
        momentum, decay = float(group["momentum"]), float(group["weight_decay"])
        gain = 1 - float(group["dampening"]) if momentum != 0 else 1.0
        sign, nesterov = -1.0 if group["maximize"] else 1.0, bool(group["nesterov"])

        def at(lr: float, step: int, *_: bool) -> SgdRule:
            return SgdRule(lr, sign, decay, momentum, gain if step > 1 else 1.0, nesterov)

        return Rules(group, at, Schedule(), need_count=False)

    def _step_by_torch(self, group: Group, lists: list[Any], **options: Any) -> None:
        parameters, gradients, buffers = lists[:3]
        if options["fused"] and len({buffer is None for buffer in buffers}) > 1:
            options["fused"] = False  # the fused kernel starts every buffer or none
        sgd(parameters, gradients, buffers, **options)
        if group["momentum"] != 0:
            for parameter, buffer in zip(parameters, buffers, strict=True):
                self.state[parameter]["momentum_buffer"] = buffer
