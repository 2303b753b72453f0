"""SparseMLPRegressor."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import check_array
from sklearn.utils.metaestimators import available_if
from typing_extensions import Self

from sparse_linear.sklearn._base import SparseMLP
from sparse_linear.sklearn._model import Model
from sparse_linear.sklearn._network import Array, Layers
from sparse_linear.sklearn._options import ATTRIBUTES_DOC, PARAMETERS_DOC
from sparse_linear.sklearn._samples import Samples
from sparse_linear.sklearn._targets import Numbers, Targets


class SparseMLPRegressor(RegressorMixin, SparseMLP):  # type: ignore[misc]
    __doc__ = f"""`MLPRegressor` for sparse input: a step costs only the features in its batch.

    It minimizes half the squared error with Adam, in float32 if `X` is float32 and otherwise in
    float64. Each column of `y` is standardized first, so the loss, `tol` and `alpha` do not depend
    on its units. Predictions, `coefs_` and `intercepts_` are in the units of `y`.
    {PARAMETERS_DOC}
    {ATTRIBUTES_DOC}

    Example:
        >>> import scipy.sparse
        >>> x = scipy.sparse.eye_array(3, format="csr")
        >>> model = SparseMLPRegressor(random_state=0).fit(x, [1e6, 2e6, 4e6])
        >>> (model.predict(x) / 1e6).round().tolist()
        [1.0, 2.0, 4.0]
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains until progress ends. If it raises an error, the estimator is as it was.

        Args:
            X: a SciPy sparse matrix, an array or a DataFrame, of shape `(rows, features)`.
            y: dense numbers, of shape `(rows,)` or `(rows, outputs)`.
            sample_weight: how much each row counts. A weight must not be negative.
        """
        self._learn(X, y, sample_weight, is_partial=False)
        return self

    @available_if(SparseMLP._has_partial_fit)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Takes one epoch over these rows. The arguments are those of `fit`."""
        self._learn(X, y, sample_weight, is_partial=True)
        return self

    def predict(self, X: Any) -> Array:
        """float64 numbers, of shape `(rows,)` for one output and otherwise `(rows, outputs)`.

        Args:
            X: a SciPy sparse matrix, an array or a DataFrame, of shape `(rows, features)`.
        """
        x = self._checked_x(X)
        return np.asarray(self._model.predict(x, self._model.targets.predictions))

    def _layers(self) -> Layers:
        (weights, biases), units = super()._layers(), _targets_of(self._model)
        weight, bias = weights[-1] * units.scale, biases[-1] * units.scale + units.offset
        weight.flags.writeable = bias.flags.writeable = False
        return Layers((*weights[:-1], weight), (*biases[:-1], bias))

    def _samples(self, x: Any, y: Any, weights: Any, classes: Any, is_partial: bool) -> Samples:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        if np.abs(y).max() > np.finfo(np.float64).max / 4:
            raise ValueError("y is so large that its differences may overflow. Scale it down.")
        return Samples.of(x, y.reshape(len(y), -1), weights)

    def _new_targets(self, samples: Samples, classes: Any, is_partial: bool) -> Targets:
        return Numbers.of(*_weighted_y(samples), is_partial=is_partial)

    def _adapt(self, model: Model, samples: Samples, classes: Any, is_partial: bool) -> None:
        """The first chunk of a stream may be one row, so the units follow all the rows so far."""
        fitted, width = _targets_of(model), samples.y.shape[1]
        if width != fitted.width:
            raise ValueError(f"y has {width} columns, but the model was fitted with {fitted.width}")
        units = fitted.following(*_weighted_y(samples), is_partial=is_partial)
        if units.scale is not fitted.scale:
            model.network.rescale_output(*fitted.change_to(units))
        model.targets = units


def _weighted_y(samples: Samples) -> tuple[Array, Array]:
    return samples.y[samples.rows], samples.weights[samples.rows]


def _targets_of(model: Model) -> Numbers:
    assert isinstance(model.targets, Numbers)
    return model.targets
