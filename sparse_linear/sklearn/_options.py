"""The estimators' parameters: what they mean, and which values they may take."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from sparse_linear.sklearn._network import ACTIVATIONS

PARAMETERS_DOC = """
    Args:
        hidden_layer_sizes: the width of each hidden layer. `()` gives a linear model.
        activation: "relu", "tanh", "logistic" or "identity", applied after each hidden layer.
        alpha: a batch's loss gains `alpha / 2 * sum(weight ** 2)`, divided by its number of rows.
        batch_size: the rows in a step. "auto" is 200, or all of them if there are fewer.
        learning_rate_init: Adam's constant rate. "auto" starts at 0.005, at 0.1 for a linear
            classifier or at 0.03 for a linear regressor, and lower if the rows of `X` have norms
            above 1. It falls to a tenth of its start.
        max_iter: the most epochs that one call of `fit` takes.
        shuffle: whether each epoch takes the rows in a new order.
        random_state: None, a seed or a `numpy.random.RandomState`. It decides the first weights,
            the order of the rows and the validation set.
        tol: the least gain, in loss or in validation score, that counts as progress.
        verbose: whether to show a progress bar.
        warm_start: whether `fit` goes on from the fitted model.
        early_stopping: whether to hold rows out, judge progress by their score, and keep the
            weights of the best epoch.
        validation_fraction: the share of the rows that `early_stopping` holds out.
        beta_1: the decay of Adam's first moment.
        beta_2: the decay of Adam's second moment.
        epsilon: what Adam adds to its denominator.
        n_iter_no_change: `fit` stops after more than this many epochs in a row without progress.

    Attributes:
        coefs_: a read-only copy of each layer's weight, of shape `(inputs, outputs)`.
        intercepts_: a read-only copy of each layer's bias.
        loss_curve_: the training loss of every epoch so far, with its penalty. `loss_` is the last.
        best_loss_: the least of those, or None with `early_stopping`.
        validation_scores_: the score of every epoch with `early_stopping`, or else None.
        best_validation_score_: the score of the weights that were kept, or None.
        n_iter_: the number of epochs in the last call.
        t_: the number of rows trained on, over all epochs.
        n_features_in_, feature_names_in_, n_layers_, n_outputs_, out_activation_: as in
            scikit-learn's own networks.
"""

_AUTO_BATCH = 200


@dataclass(frozen=True)
class Options:
    """Checked parameters. None stands for "auto"."""

    hidden: tuple[int, ...]
    activation: str
    alpha: float
    batch_size: int
    rate: float | None
    max_iter: int
    shuffle: bool
    tol: float
    verbose: bool
    warm_start: bool
    early_stopping: bool
    validation_fraction: float
    betas: tuple[float, float]
    epsilon: float
    patience: float

    def rate_at(self, step: int, row_norm: float, linear_rate: float) -> float:
        """A small data set has few steps to learn in, and a large one needs small steps."""
        if self.rate is not None:
            return self.rate
        # A step moves the outputs further on longer rows. Hidden layers pass on only part of that.
        size = max(row_norm, 1)
        start = max(0.005 / math.sqrt(size) if self.hidden else linear_rate / size, 1e-3)
        return start * max(1 / math.sqrt(1 + step / 100), 0.1)


def checked_options(given: Mapping[str, Any]) -> Options:
    def require(name: str, holds: Callable[[Any], bool], expected: str) -> Any:
        if not holds(given[name]):
            raise ValueError(f"{name} must be {expected}, but is {given[name]!r}")
        return given[name]

    def number(name: str, holds: Callable[[Any], bool], expected: str) -> float:
        return float(require(name, lambda v: isinstance(v, Real) and holds(v), expected))

    def not_negative(name: str) -> float:
        return number(name, lambda v: 0 <= v < math.inf, "a finite number, 0 or more")

    def positive(name: str, other: str = "") -> float:
        return number(name, lambda v: 0 < v < math.inf, f"a finite number above 0{other}")

    def beta(name: str) -> float:
        return number(name, lambda v: 0 <= v < 1, "0 or more, and below 1")

    def count(name: str, other: str = "") -> int:
        return int(require(name, _is_count, f"an integer above 0{other}"))

    def flag(name: str) -> bool:
        return bool(require(name, lambda v: isinstance(v, Integral | np.bool_), "True or False"))

    def is_auto(name: str) -> bool:
        return isinstance(given[name], str) and given[name] == "auto"

    sizes = require(
        "hidden_layer_sizes", lambda v: all(map(_is_count, _listed(v))), "integers above 0"
    )
    rate, names, or_auto = "learning_rate_init", list(ACTIVATIONS), ', or "auto"'
    return Options(
        hidden=tuple(map(int, _listed(sizes))),
        activation=require("activation", lambda v: v in names, f"one of {names}"),
        alpha=not_negative("alpha"),
        batch_size=_AUTO_BATCH if is_auto("batch_size") else count("batch_size", or_auto),
        rate=None if is_auto(rate) else positive(rate, or_auto),
        max_iter=count("max_iter"),
        shuffle=flag("shuffle"),
        tol=not_negative("tol"),
        verbose=flag("verbose"),
        warm_start=flag("warm_start"),
        early_stopping=flag("early_stopping"),
        validation_fraction=beta("validation_fraction"),
        betas=(beta("beta_1"), beta("beta_2")),
        epsilon=positive("epsilon"),
        patience=number(
            "n_iter_no_change", lambda v: _is_count(v) or v == math.inf, "an integer above 0 or inf"
        ),
    )


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) > 0


def _listed(sizes: Any) -> list[Any]:
    return list(sizes) if np.iterable(sizes) and not isinstance(sizes, str) else [sizes]
