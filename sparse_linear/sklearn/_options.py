"""The estimators' parameters: what they mean, and which values they may take."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, TypeAlias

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
        n_iter_no_change: `fit` stops after more than this many epochs in a row without progress."""

ATTRIBUTES_DOC = """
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
            scikit-learn's own networks."""

_AUTO_BATCH = 200


# What a parameter must be: in words, as a type, and as a test of a value of that type.
_Rule: TypeAlias = tuple[str, Any, Callable[[Any], bool]]
_NOT_NEGATIVE: _Rule = "a finite number, 0 or more", Real, lambda v: 0 <= v < math.inf
_POSITIVE: _Rule = "a finite number above 0", Real, lambda v: 0 < v < math.inf
_FRACTION: _Rule = "0 or more, and below 1", Real, lambda v: 0 <= v < 1
_COUNT: _Rule = "an integer above 0", Integral, lambda v: v > 0
_PATIENCE: _Rule = "an integer above 0 or inf", Real, lambda v: _is_count(v) or v == math.inf
_FLAG: _Rule = "True or False", Integral | np.bool_, lambda v: True
_SIZES: _Rule = "integers above 0", object, lambda v: all(map(_is_count, _listed(v)))
_ACTIVATION: _Rule = f"one of {list(ACTIVATIONS)}", str, lambda v: v in ACTIVATIONS


class Options:
    """Checked parameters. A rate of None stands for "auto"."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        def checked(name: str, rule: _Rule, other: str = "") -> Any:
            expected, kind, holds = rule
            if not (isinstance(given[name], kind) and holds(given[name])):
                raise ValueError(f"{name} must be {expected}{other}, but is {given[name]!r}")
            return given[name]

        def unless_auto(name: str, rule: _Rule) -> Any:
            is_auto = isinstance(given[name], str) and given[name] == "auto"
            return None if is_auto else checked(name, rule, ', or "auto"')

        self.hidden = tuple(map(int, _listed(checked("hidden_layer_sizes", _SIZES))))
        self.activation: str = checked("activation", _ACTIVATION)
        self.alpha = float(checked("alpha", _NOT_NEGATIVE))
        self.batch_size = int(unless_auto("batch_size", _COUNT) or _AUTO_BATCH)
        rate = unless_auto("learning_rate_init", _POSITIVE)
        self.rate = None if rate is None else float(rate)
        self.max_iter = int(checked("max_iter", _COUNT))
        self.shuffle = bool(checked("shuffle", _FLAG))
        self.tol = float(checked("tol", _NOT_NEGATIVE))
        self.verbose = bool(checked("verbose", _FLAG))
        self.warm_start = bool(checked("warm_start", _FLAG))
        self.early_stopping = bool(checked("early_stopping", _FLAG))
        self.validation_fraction = float(checked("validation_fraction", _FRACTION))
        self.betas = float(checked("beta_1", _FRACTION)), float(checked("beta_2", _FRACTION))
        self.epsilon = float(checked("epsilon", _POSITIVE))
        self.patience = float(checked("n_iter_no_change", _PATIENCE))

    def rate_at(self, step: int, row_norm: float, linear_rate: float) -> float:
        """A small data set has few steps to learn in, and a large one needs small steps."""
        if self.rate is not None:
            return self.rate
        # A step moves the outputs further on longer rows. Hidden layers pass on only part of that.
        size = max(row_norm, 1)
        start = max(0.005 / math.sqrt(size) if self.hidden else linear_rate / size, 1e-3)
        return start * max(1 / math.sqrt(1 + step / 100), 0.1)


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) > 0


def _listed(sizes: Any) -> list[Any]:
    return list(sizes) if np.iterable(sizes) and not isinstance(sizes, str) else [sizes]
