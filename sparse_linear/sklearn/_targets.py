"""One class for each kind of target: its encoding, its loss, its score and its predictions.

In each, `width` is the number of the network's outputs, and `loss_of_guessing` is the loss if they
are all zero. `encode` gives an array with a row for each sample, as `losses` takes them. `losses`
gives one for each row, and `outcomes` as little about each row as `score` needs.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np
import scipy.sparse as sp
import torch
from sklearn.metrics import r2_score
from torch import Tensor
from torch.nn import functional

from sparse_linear.sklearn._network import Array


class _Defaults:
    linear_rate: ClassVar[float] = 0.1  # where the automatic rate of a linear model starts

    def score(self, outcomes: Array, weights: Array) -> float:
        return float(np.average(outcomes, weights=weights))

    def first_bias(self, y: Any, weights: Array) -> Array | float:
        return 0.0


@dataclass(frozen=True, eq=False)
class Classes(_Defaults):
    """One class for each row. Two classes share one output."""

    classes: Array

    @property
    def width(self) -> int:
        return 1 if len(self.classes) == 2 else len(self.classes)

    @property
    def out_activation(self) -> str:
        return "logistic" if self.width == 1 else "softmax"

    @property
    def loss_of_guessing(self) -> float:
        return math.log(len(self.classes))

    def encode(self, y: Array) -> Array:
        present, codes = np.unique(y, return_inverse=True)
        places = {name: place for place, name in enumerate(self.classes.tolist())}
        if unseen := [name for name in present.tolist() if name not in places]:
            raise ValueError(
                f"y has classes that the model does not: {unseen[:10]}. Give every class as "
                "`classes` in the first call of partial_fit, or fit afresh."
            )
        return np.array([places[name] for name in present.tolist()], np.int64)[codes]

    def losses(self, out: Tensor, y: Tensor) -> Tensor:
        if self.width == 1:
            return _binary_losses(out[:, 0], y)
        return functional.cross_entropy(out, y, reduction="none")

    def outcomes(self, out: Tensor, y: Tensor) -> Array:
        return (self._codes(out) == y).numpy()

    def predictions(self, out: Tensor) -> Array:
        return np.asarray(self.classes[self._codes(out).numpy()])

    def probabilities(self, out: Tensor, *, log: bool) -> Array:
        if self.width == 1:
            return _sigmoid(torch.cat([-out, out], dim=1), log)
        return (out.log_softmax(1) if log else out.softmax(1)).numpy()

    def _codes(self, out: Tensor) -> Tensor:
        return (out[:, 0] > 0).long() if self.width == 1 else out.argmax(1)


@dataclass(frozen=True, eq=False)
class Labels(_Defaults):
    """Any number of labels for each row. They are made dense only a batch at a time."""

    out_activation: ClassVar[str] = "logistic"

    classes: Array
    sparse_type: type | None  # that of the predictions, if y was sparse

    @property
    def width(self) -> int:
        return len(self.classes)

    @property
    def loss_of_guessing(self) -> float:
        return self.width * math.log(2)

    def encode(self, y: Any) -> Any:
        if y.dtype.kind in "biuf":
            y = sp.csr_array(y, dtype=np.float64, copy=True)
            if np.isin(y.data, (0, 1)).all():
                y.sum_duplicates()
                return y.sign()  # a repeated label counts once
        raise ValueError(
            "a y with several columns must hold only 0 and 1, as MultiLabelBinarizer gives. For "
            "counts or signs, pass y > 0. For several multi-class targets, use "
            "MultiOutputClassifier."
        )

    def losses(self, out: Tensor, y: Any) -> Tensor:
        return _binary_losses(out, y.to_dense()).sum(1)

    def outcomes(self, out: Tensor, y: Any) -> Array:
        is_right: Tensor = (out > 0) == y.to_dense().bool()
        return is_right.all(1).numpy()

    def first_bias(self, y: Any, weights: Array) -> Array:
        """Each label's log odds. Most are rare, and learning that first would waste the layers."""
        present = y.T @ weights
        return np.asarray(np.log1p(present) - np.log1p(np.maximum(weights.sum() - present, 0)))

    def predictions(self, out: Tensor) -> Any:
        chosen = (out > 0).numpy()
        return (chosen if self.sparse_type is None else self.sparse_type(chosen)).astype(np.int64)

    def probabilities(self, out: Tensor, *, log: bool) -> Array:
        return _sigmoid(out, log)


@dataclass(frozen=True, eq=False)
class Spread:
    """The weighted mean and standard deviation of each column."""

    weight: float
    mean: Array
    deviation: Array

    @staticmethod
    def of(y: Array, weights: Array) -> "Spread":
        # From one of the rows, so that a constant is exact, and in units that cannot overflow.
        gaps = y - y[0]
        unit = _or_one(np.abs(gaps).max(0))
        gaps /= unit
        mean = np.average(gaps, 0, weights)
        deviation = np.sqrt(np.average((gaps - mean) ** 2, 0, weights))
        return Spread(weights.sum(), y[0] + mean * unit, deviation * unit)

    def joined(self, other: "Spread") -> "Spread":
        weight, gap = self.weight + other.weight, other.mean - self.mean
        ours, theirs = math.sqrt(self.weight / weight), math.sqrt(other.weight / weight)
        within = np.hypot(ours * self.deviation, theirs * other.deviation)
        return Spread(weight, self.mean + theirs**2 * gap, np.hypot(within, ours * theirs * gap))


@dataclass(frozen=True, eq=False)
class Numbers(_Defaults):
    """The network learns `(y - offset) / scale`. A scale is 0 while its column is constant."""

    # Any faster, and the loss overshoots for so long that its progress seems to have ended.
    linear_rate: ClassVar[float] = 0.03
    out_activation: ClassVar[str] = "identity"

    offset: Array
    scale: Array
    seen: Spread
    bounds: tuple[Array, Array] | None = None  # the least and the greatest target that count

    @property
    def width(self) -> int:
        return len(self.offset)

    @property
    def loss_of_guessing(self) -> float:
        return self.width / 2

    @staticmethod
    def of(y: Array, weights: Array, *, is_partial: bool) -> "Numbers":
        if is_partial:
            y = _drawn_in(y, np.median(y, 0), np.zeros(y.shape[1]))
        seen = Spread.of(y, weights)
        return Numbers(seen.mean, seen.deviation, seen, (y.min(0), y.max(0)))

    def following(self, y: Array, weights: Array, *, is_partial: bool) -> "Numbers":
        """Changes the units only when they are far off, as that may cost a pass over the weight."""
        if is_partial:
            mean, deviation = self.seen.mean, self.seen.deviation
            low, high = self.bounds or (mean - deviation, mean + deviation)
            y = _drawn_in(y, mean, np.maximum(mean - low, high - mean))
            seen = self.seen.joined(Spread.of(y, weights))
            bounds = np.minimum(low, y.min(0)), np.maximum(high, y.max(0))
        else:
            seen, bounds = Spread.of(y, weights), (y.min(0), y.max(0))
        scale = np.where(seen.deviation > 0, seen.deviation, self.scale)
        is_off = np.abs(seen.mean - self.offset) > scale / 2
        is_off |= (scale / 2 > self.scale) | (scale < self.scale / 2)
        offset, scale = (seen.mean, scale) if is_off.any() else (self.offset, self.scale)
        return Numbers(offset, scale, seen, bounds)

    def change_to(self, other: "Numbers") -> tuple[Array, Array]:
        """The factor and the shift that take outputs from these units to the other's."""
        unit = _or_one(other.scale)
        return self.scale / unit, np.where(other.scale > 0, self.offset - other.offset, 0) / unit

    def encode(self, y: Array) -> Array:
        assert self.bounds is not None
        return np.asarray((y.clip(*self.bounds) - self.offset) / _or_one(self.scale))

    def losses(self, out: Tensor, y: Tensor) -> Tensor:
        return (out - y.to(out.dtype)).square().sum(1) / 2

    def outcomes(self, out: Tensor, y: Tensor) -> Array:
        return np.stack([y.numpy(), out.numpy() * (self.scale > 0)], axis=1)

    def score(self, outcomes: Array, weights: Array) -> float:
        return float(r2_score(outcomes[:, 0], outcomes[:, 1], sample_weight=weights))

    def predictions(self, out: Tensor) -> Array:
        y: Array = out.numpy() * self.scale + self.offset
        return y[:, 0] if self.width == 1 else y


Targets: TypeAlias = Classes | Labels | Numbers


def _drawn_in(y: Array, center: Array, reach: Array) -> Array:
    """Lets each row lie at most twice as far out as the next, or as any earlier row (`reach`).

    A lone outlier would set the units, and with them the size of every later step. Each far row
    doubles the limit, so targets that keep coming are soon learned in full.
    """
    gaps = np.vstack([np.sort(np.abs(y - center), 0)[::-1], reach]).clip(min=reach)
    with np.errstate(over="ignore"):
        limits = np.ldexp(gaps, np.arange(len(gaps), dtype=np.int32)[:, None])
        limit = limits.min(0, initial=math.inf, where=gaps > 0)
        return np.where(gaps[0] > limit, y.clip(center - limit, center + limit), y)


def _binary_losses(out: Tensor, y: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(out, y.to(out.dtype), reduction="none")


def _sigmoid(out: Tensor, log: bool) -> Array:
    return (functional.logsigmoid(out) if log else out.sigmoid()).numpy()


def _or_one(scale: Array) -> Array:
    return np.where(scale > 0, scale, 1.0)
