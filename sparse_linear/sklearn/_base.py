"""What the two estimators share: parameters, fitted attributes, and the course of a call."""

import copy
import math
import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from sparse_linear._core.validation import MAX_EXTENT, check_extent
from sparse_linear.sklearn._fitting import Outcome, require_finite, train, train_once
from sparse_linear.sklearn._model import Model
from sparse_linear.sklearn._network import Array, Layers, Network, first_layers, own_modes
from sparse_linear.sklearn._options import Options
from sparse_linear.sklearn._samples import Samples, refuse_hidden_values
from sparse_linear.sklearn._targets import Classes, Targets

_FLOATS = (np.float64, np.float32)  # anything else becomes the first
# Adam moves a weight by about its rate, so below these a call cannot overflow.
_SAFE_RATE, _SAFE_VALUE, _SAFE_PENALTY = 1.0, 1e6, 1e6


@dataclass(repr=False, eq=False)
class SparseMLP(BaseEstimator):  # type: ignore[misc]
    """scikit-learn finds the parameters in the constructor that `dataclass` writes."""

    hidden_layer_sizes: Sequence[int] | int = (100,)
    activation: Literal["relu", "tanh", "logistic", "identity"] = "relu"
    _: KW_ONLY
    alpha: float = 1e-4
    batch_size: int | Literal["auto"] = "auto"
    learning_rate_init: float | Literal["auto"] = "auto"
    max_iter: int = 200
    shuffle: bool = True
    random_state: int | np.random.RandomState | None = None
    tol: float = 1e-4
    verbose: bool | int = False
    warm_start: bool = False
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: int = 10

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    @property
    def coefs_(self) -> Sequence[Array]:
        """A read-only copy of each layer's weight, of shape `(inputs, outputs)`."""
        return self._layers().weights

    @property
    def intercepts_(self) -> Sequence[Array]:
        """A read-only copy of each layer's bias."""
        return self._layers().biases

    def _layers(self) -> Layers:
        check_is_fitted(self)
        return self._model.network.layers()

    def _samples(self, x: Any, y: Any, weights: Any, classes: Any, is_partial: bool) -> Samples:
        """Checks `y`, and gives each row its whole weight."""
        raise NotImplementedError

    def _new_targets(self, samples: Samples, classes: Any, is_partial: bool) -> Targets:
        raise NotImplementedError

    def _adapt(self, model: Model, samples: Samples, classes: Any, is_partial: bool) -> None:
        """Readies a fitted model for more targets, or refuses them before it changes anything."""
        raise NotImplementedError

    def _has_partial_fit(self) -> bool:
        if self.early_stopping:
            raise AttributeError("partial_fit holds no rows out, so it needs early_stopping=False")
        return True

    def _learn(
        self, x: Any, y: Any, weights: Any, classes: Any = None, *, is_partial: bool
    ) -> None:
        # Not get_params(), which holds a subclass's own parameters and may lack these.
        options, outcome = Options(vars(self)), Outcome()
        goes_on = self.__sklearn_is_fitted__() and (is_partial or options.warm_start)
        before = dict(vars(self))
        try:
            with own_modes(grad=True):
                x, y = self._checked_data(x, y, reset=not goes_on)
                samples = self._samples(x, y, weights, classes, is_partial)
                may_diverge = not is_partial or _may_overflow(samples, options)
                if goes_on:
                    self._check_layers(options)
                    # A copy costs a pass over the weights, which a small chunk must not.
                    model = copy.deepcopy(self._model) if may_diverge else self._model
                    self._adapt(model, samples, classes, is_partial)
                    samples, held_out = _encoded(samples, model.targets, model.split_seed, options)
                else:
                    model, samples, held_out = self._start(samples, classes, is_partial, options)
                model.begin_call(samples, options, afresh=not is_partial)
                if is_partial:
                    train_once(model, samples, options, outcome)
                else:
                    train(model, samples, held_out, options, outcome)
                if may_diverge:
                    require_finite(model, samples, options)
            self._publish(model, outcome)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and outcome.epochs:
                self._publish(model, outcome)
            else:
                self.__dict__ = before
            raise
        if outcome.warning is not None:
            warnings.warn(outcome.warning, ConvergenceWarning, stacklevel=3)

    def _check_layers(self, options: Options) -> None:
        network = self._model.network
        fitted = network.sizes[1:-1], network.activation
        asked = options.hidden, options.activation
        if fitted != asked:
            raise ValueError(
                f"the model was fitted with hidden_layer_sizes and activation {fitted}, and cannot "
                f"go on with {asked}. Call fit with warm_start=False to start again."
            )

    def _start(
        self, samples: Samples, classes: Any, is_partial: bool, options: Options
    ) -> tuple[Model, Samples, Samples | None]:
        seed, split_seed = check_random_state(self.random_state).randint(2**31 - 1, size=2).tolist()
        random = np.random.default_rng(seed)
        targets = self._new_targets(samples, classes, is_partial)
        samples, held_out = _encoded(samples, targets, split_seed, options)
        sizes = (samples.x.shape[1], *options.hidden, targets.width)
        is_seen, row_norm = samples.features_present(), samples.row_norm()
        layers = first_layers(sizes, options.activation, is_seen, samples.x.dtype, random)
        if (size := row_norm / math.sqrt(sizes[0])) > 1:  # Glorot assumes features of size 1
            layers.weights[0][:] /= size
        layers.biases[-1][:] = targets.first_bias(samples.y, samples.weights)
        network = Network(layers, options.activation)
        return Model(network, targets, random, split_seed, row_norm), samples, held_out

    def _publish(self, model: Model, outcome: Outcome) -> None:
        is_validated = outcome.best_score is not None
        self._model: Model = model
        self.n_iter_, self.t_ = outcome.epochs, model.rows_trained
        self.n_layers_, self.n_outputs_ = len(model.network.sizes), model.targets.width
        self.out_activation_ = model.targets.out_activation
        self.loss_curve_, self.loss_ = model.losses, model.losses[-1]
        self.best_loss_ = None if is_validated else model.least_loss
        self.validation_scores_ = model.scores if is_validated else None
        self.best_validation_score_ = outcome.best_score

    def _checked_data(self, x: Any, y: Any, *, reset: bool) -> tuple[Any, Any]:
        refuse_hidden_values(x, "X")
        refuse_hidden_values(y, "y")
        x, y = validate_data(
            self, x, y, reset=reset, accept_sparse="csr", dtype=_FLOATS, multi_output=True
        )
        check_extent(x.shape[1], "features")
        if y.ndim == 2 and y.shape[1] > MAX_EXTENT:
            raise ValueError(
                f"y has {y.shape[1]:,} columns; the limit is {MAX_EXTENT:,}. Drop the empty ones."
            )
        if y.ndim == 2 and y.shape[1] == 1 and not sp.issparse(y):
            y = column_or_1d(y, warn=True)
        return x, y

    def _checked_x(self, x: Any) -> Any:
        check_is_fitted(self)
        refuse_hidden_values(x, "X")
        return validate_data(self, x, reset=False, accept_sparse="csr", dtype=_FLOATS)


def _may_overflow(samples: Samples, options: Options) -> bool:
    return (
        (options.rate or 0) > _SAFE_RATE
        or samples.largest_value() > _SAFE_VALUE
        or options.alpha > _SAFE_PENALTY * float(samples.weights[samples.rows].mean())
    )


def _encoded(
    samples: Samples, targets: Targets, seed: int, options: Options
) -> tuple[Samples, Samples | None]:
    """The rows to train on, and any to hold out."""
    samples = replace(samples, y=targets.encode(samples.y))
    if not options.early_stopping:
        return samples, None
    return samples.split(options.validation_fraction, seed, by_class=isinstance(targets, Classes))
