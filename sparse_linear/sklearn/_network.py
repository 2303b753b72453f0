"""The layers and their optimizer: one step, and copies in and out."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sparse_linear._batch import SparseBatch
from sparse_linear._batch.conversion import Input
from sparse_linear._batch.memory import from_numpy
from sparse_linear._core.arguments import RowSparse
from sparse_linear._core.kernels import on_huge_pages
from sparse_linear._core.slots import slots
from sparse_linear._ops.addmm import addmm
from sparse_linear.optim import Adam

Array: TypeAlias = NDArray[Any]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "logistic": torch.sigmoid,
    "identity": lambda hidden: hidden,
}

# A step is at most this many times the gradient over the damping. Hidden layers need longer ones,
# to forget their random start.
_LINEAR_PACE, _HIDDEN_PACE = 2, 32
# A row may owe this share of the damping, or this much in any case.
_DEBT_SHARE, _LEAST_DEBT = 0.1, 1e-3


class Layers(NamedTuple):
    weights: Sequence[Array]  # each (inputs, outputs)
    biases: Sequence[Array]


@contextmanager
def own_modes(*, grad: bool) -> Iterator[None]:
    """Sets aside the caller's modes, which PyTorch keeps for each thread."""
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        torch.autocast("cpu", enabled=False),
    ):
        yield


def divergence() -> ValueError:
    return ValueError(
        "training diverged: the loss or its gradient overflowed. Lower learning_rate_init, or "
        "scale X, as with MaxAbsScaler."
    )


def first_layers(
    sizes: Sequence[int], activation: str, is_seen: Array, dtype: Any, random: np.random.Generator
) -> Layers:
    """Glorot's uniform start. A feature that is not in the data starts at zero."""
    if len(sizes) == 2:  # a linear model has no symmetry to break
        return Layers([np.zeros(sizes, dtype)], [np.zeros(sizes[1], dtype)])
    weights, biases = [], []
    for inputs, outputs in pairwise(sizes):
        bound = math.sqrt((2 if activation == "logistic" else 6) / (inputs + outputs))
        weight = random.random((inputs, outputs), dtype=dtype)
        weight -= 0.5
        weight *= 2 * bound
        weights.append(weight)
        biases.append(np.zeros(outputs, dtype))
    weights[0][~is_seen] = 0
    for bias in biases[:-1]:
        bias += 1e-3  # or ReLU would pass no gradient to a row of new features
    return Layers(weights, biases)


class Network:
    """Its tensors are never shared with NumPy, which would turn deferral off."""

    def __init__(self, layers: Layers, activation: str) -> None:
        self.activation, self.dtype = activation, layers.weights[0].dtype
        self.sizes = (len(layers.weights[0]), *map(len, layers.biases))
        # The penalty's strength summed over all steps, and the part that each row has paid.
        self._charged, self._paid = 0.0, np.zeros(self.sizes[0])
        self.damping = 0.0  # the part of it that shortens the steps
        self._swept = 0.0  # what it was when all rows were last searched for debts
        self.load(layers)

    def load(self, layers: Layers) -> None:
        """Takes these weights, and starts the optimizer afresh."""
        self._weights = [nn.Parameter(_as_own_tensor(weight)) for weight in layers.weights]
        self._biases = [nn.Parameter(_as_own_tensor(bias)) for bias in layers.biases]
        groups = [{"params": self._weights}, {"params": self._biases}]
        self._optimizer = Adam(groups, updates="deferred")
        self._copy: Layers | None = None

    def __call__(self, x: Input) -> Tensor:
        out = addmm(self._biases[0], x, self._weights[0])
        for weight, bias in zip(self._weights[1:], self._biases[1:], strict=True):
            out = torch.addmm(bias, ACTIVATIONS[self.activation](out), weight)
        return out

    def step(self, loss: Tensor, strength: float, *, is_damped: bool, **adam: Any) -> float:
        """Descends `loss + strength / 2 * sum(weight ** 2)`, and returns that penalty.

        Adam's steps keep their length however small a penalty makes the best weights, and would
        drown them in noise. So its epsilon grows with the penalty charged, which makes it SGD at a
        rate that falls as 1 / (strength * steps). Without `is_damped`, only late payments count.

        A gradient whose square overflows would freeze Adam for good, so it changes nothing.
        """
        parameters = [*self._weights, *self._biases]
        try:
            loss.backward()
            with torch.no_grad():
                gradients: list[Any] = [parameter.grad for parameter in parameters]
                terms = gradients[0].terms  # the first weight's gradient is factored
                (rows,), gradients[0] = terms.as_rows()
                is_late = (self._paid[rows.numpy()] < self._charged).any()
                allowed = max(_DEBT_SHARE * self.damping, _LEAST_DEBT)
                if is_sweep := self._charged - self._swept > allowed:
                    rows, gradients[0] = self._with_debtors(rows, gradients[0], allowed)
                    terms.rows = RowSparse(rows[None], gradients[0])
                penalty = self._penalize(rows, gradients, strength) if strength else 0.0
                if not math.isfinite(loss.item() + penalty + sum(map(_squares, gradients))):
                    raise divergence()
            self._copy = None
            if is_sweep:
                self._swept = self._charged
            if is_damped or is_late:
                self.damping += strength
            pace = _LINEAR_PACE if len(self._weights) == 1 else _HIDDEN_PACE
            of_weights, of_biases = self._optimizer.param_groups
            of_weights.update(adam, eps=adam["eps"] + adam["lr"] * self.damping / pace)
            of_biases.update(adam)
            self._optimizer.step()
            if strength:
                self._charged += strength
                self._paid[rows.numpy()] = self._charged
        finally:
            for parameter in parameters:
                parameter.grad = None
        return penalty / 2

    def _with_debtors(self, rows: Tensor, values: Tensor, allowed: float) -> tuple[Tensor, Tensor]:
        """Widens the first gradient to the rows that owe too much, as they may never come again."""
        is_due = self._charged - self._paid > allowed
        is_due[rows.numpy()] = True
        due = torch.from_numpy(np.flatnonzero(is_due))
        widened = values.new_zeros(len(due), values.shape[1])
        widened[torch.searchsorted(due, rows)] = values
        return due, widened

    def _penalize(self, rows: Tensor, gradients: list[Tensor], strength: float) -> float:
        """Adds the penalty's gradient, and returns twice the penalty.

        A row of the first weight pays for all the steps since it was last touched. The objective
        is then that of a penalty on every step, but a step costs only the rows that it touches.
        """
        owed = self._charged + strength - self._paid[rows.numpy()]
        roots = torch.from_numpy(np.sqrt(owed).astype(self.dtype))
        offsets = torch.arange(len(rows) + 1, device="cpu")
        picks = SparseBatch(offsets, rows, roots, (len(rows), self.sizes[0]))
        scaled = addmm(None, picks, self._weights[0])  # indexing would bring every row up to date
        gradients[0].addcmul_(scaled, roots[:, None])
        total = _squares(scaled)
        for weight, gradient in zip(self._weights[1:], gradients[1:], strict=False):
            gradient.add_(weight, alpha=min(strength, torch.finfo(weight.dtype).max))
            total += strength * _squares(weight)
        return total

    def rescale_output(self, factor: Array, shift: Array) -> None:
        """Makes each output `factor * output + shift`."""
        self._settle()
        self._copy = None
        with torch.no_grad():
            self._weights[-1].mul_(torch.from_numpy(factor))
            self._biases[-1].mul_(torch.from_numpy(factor)).add_(torch.from_numpy(shift))

    def layers(self) -> Layers:
        """A read-only copy, which is kept until the weights change."""
        if self._copy is None:
            self._copy = self._copied_layers()
        return self._copy

    def _copied_layers(self) -> Layers:
        self._settle()
        return Layers(tuple(map(_as_array, self._weights)), tuple(map(_as_array, self._biases)))

    def _settle(self) -> None:
        """Brings every row up to date.

        It must not count as an interruption. After a few of those deferral stops, and the
        estimator would round differently from its pickled copy.
        """
        if self._optimizer.pending_steps(weight := self._weights[0]):
            self._optimizer.flush()
            slots[id(weight)].interruptions.cause = None

    def __getstate__(self) -> dict[str, Any]:
        """NumPy arrays, which joblib can compress and map, and any version of PyTorch can read."""
        weights, biases = self._copy or self._copied_layers()
        states = (self._optimizer.state.get(p, {}) for p in (*self._weights, *self._biases))
        return {
            "weights": weights,
            "biases": biases,
            "activation": self.activation,
            "adam": [{name: _as_array(t) for name, t in state.items()} for state in states],
            "charged": self._charged,
            "paid": self._paid,
            "damping": self.damping,
            "swept": self._swept,
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        with own_modes(grad=False):
            Network.__init__(self, Layers(saved["weights"], saved["biases"]), saved["activation"])
            for parameter, state in zip(self._weights + self._biases, saved["adam"], strict=True):
                self._optimizer.state[parameter] = {k: _as_own_tensor(a) for k, a in state.items()}
        self._charged, self._paid = saved["charged"], np.array(saved["paid"])
        self.damping, self._swept = saved.get("damping", 0.0), saved.get("swept", 0.0)


def _squares(tensor: Tensor) -> float:
    flat = tensor.reshape(-1)
    return flat.dot(flat).item()


def _as_own_tensor(array: Array) -> Tensor:
    source = from_numpy(array).view(array.shape)
    tensor = source.new_empty(source.shape)
    if tensor.dim() == 2:
        on_huge_pages(tensor)
    return tensor.copy_(source)


def _as_array(tensor: Tensor) -> Array:
    array = tensor.detach().clone().numpy()
    array.flags.writeable = False
    return array
