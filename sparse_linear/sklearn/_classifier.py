"""SparseMLPClassifier."""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from typing_extensions import Self

from sparse_linear.sklearn._base import SparseMLP
from sparse_linear.sklearn._model import Model
from sparse_linear.sklearn._network import Array
from sparse_linear.sklearn._options import PARAMETERS_DOC
from sparse_linear.sklearn._prediction import predicted
from sparse_linear.sklearn._samples import Samples
from sparse_linear.sklearn._targets import Classes, Labels, Targets


class SparseMLPClassifier(ClassifierMixin, SparseMLP):  # type: ignore[misc]
    __doc__ = f"""`MLPClassifier` for sparse input: a step costs only the features in its batch.

    It minimizes the cross-entropy with Adam, in float32 if `X` is float32 and otherwise in float64.
    {PARAMETERS_DOC}        classes_: the classes, in the order of `predict_proba`'s columns.

    Example:
        >>> import scipy.sparse
        >>> x = scipy.sparse.eye_array(3, format="csr")
        >>> model = SparseMLPClassifier(random_state=0).fit(x, ["ant", "bee", "cow"])
        >>> model.predict(x).tolist()
        ['ant', 'bee', 'cow']
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains until progress ends. If it raises an error, the estimator is as it was.

        Args:
            X: a SciPy sparse matrix, an array or a DataFrame, of shape `(rows, features)`.
            y: each row's class, or a dense or sparse 0/1 matrix with a column for each label.
            sample_weight: how much each row counts. A weight must not be negative.
        """
        self._learn(X, y, sample_weight, is_partial=False)
        return self

    @available_if(SparseMLP._has_partial_fit)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Takes one epoch over these rows. The other arguments are those of `fit`.

        Args:
            classes: every class that any call will have. The first call needs it, unless `y` has
                a column for each label.
        """
        self._learn(X, y, sample_weight, classes, is_partial=True)
        return self

    def predict(self, X: Any) -> Any:
        """Each row's likeliest class, or a 0/1 matrix of labels, which is sparse if `y` was.

        Args:
            X: a SciPy sparse matrix, an array or a DataFrame, of shape `(rows, features)`.
        """
        x = self._checked_x(X)
        return predicted(self._model.network, x, _targets_of(self._model).predictions)

    def predict_proba(self, X: Any) -> Array:
        """The probability of each of `classes_`, of shape `(rows, classes)`.

        Args:
            X: a SciPy sparse matrix, an array or a DataFrame, of shape `(rows, features)`.
        """
        return self._probabilities(X, log=False)

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`, which stays finite where that rounds to zero.

        Args:
            X: a SciPy sparse matrix, an array or a DataFrame, of shape `(rows, features)`.
        """
        return self._probabilities(X, log=True)

    def _probabilities(self, x: Any, *, log: bool) -> Array:
        x = self._checked_x(x)
        decode = partial(_targets_of(self._model).probabilities, log=log)
        return np.asarray(predicted(self._model.network, x, decode))

    def _checked_y(self, y: Any) -> Any:
        if y.ndim == 1:
            check_classification_targets(y)
        return y

    def _new_targets(self, samples: Samples, classes: Any, is_partial: bool) -> Targets:
        y, targets = samples.y, _described(samples.y, classes)
        if is_partial and classes is None and y.ndim == 1:
            raise ValueError("the first call of partial_fit needs `classes`, with every class")
        if y.ndim == 1 and len(targets.classes) < 2:
            raise ValueError(
                f"a classifier needs two classes, but got one class or none: {targets.classes}"
            )
        self.classes_ = targets.classes.copy()
        return targets

    def _adapt(self, model: Model, samples: Samples, classes: Any, is_partial: bool) -> None:
        fitted, y = _targets_of(model), samples.y
        shape = (fitted.width,) if isinstance(fitted, Labels) else ()
        if y.shape[1:] != shape:
            raise ValueError(
                f"y must have shape {(y.shape[0], *shape)}, as the model was fitted, but has "
                f"{y.shape}"
            )
        if classes is not None and not np.array_equal(
            _described(y, classes).classes, fitted.classes
        ):
            raise ValueError(f"`classes` must stay {fitted.classes}, but is {classes}")


def _described(y: Any, classes: Any) -> Classes | Labels:
    if y.ndim == 1:
        return Classes(np.unique(y if classes is None else classes))
    names = np.arange(y.shape[1]) if classes is None else np.array(classes)
    if names.shape != y.shape[1:]:
        raise ValueError(f"`classes` must name the {y.shape[1]} columns of y, but is {classes}")
    if not sp.issparse(y):
        return Labels(names, None)
    return Labels(names, sp.csr_matrix if isinstance(y, sp.spmatrix) else sp.csr_array)


def _targets_of(model: Model) -> Classes | Labels:
    assert isinstance(model.targets, Classes | Labels)
    return model.targets
