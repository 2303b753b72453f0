"""SparseMLPClassifier."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import scipy.sparse as sp
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from typing_extensions import Self

from sparse_linear.sklearn._base import SparseMLP
from sparse_linear.sklearn._model import Model
from sparse_linear.sklearn._network import Array
from sparse_linear.sklearn._options import ATTRIBUTES_DOC, PARAMETERS_DOC
from sparse_linear.sklearn._samples import Samples
from sparse_linear.sklearn._targets import Classes, Labels, Targets


@dataclass(repr=False, eq=False, kw_only=True)
class SparseMLPClassifier(ClassifierMixin, SparseMLP):  # type: ignore[misc]
    __doc__ = f"""`MLPClassifier` for sparse input: a step costs only the features in its batch.

    It minimizes the cross-entropy with Adam, in float32 if `X` is float32 and otherwise in float64.
    {PARAMETERS_DOC}
        class_weight: a dict from a class to the weight of its rows, or "balanced" to make
            the classes weigh the same in all. It multiplies `sample_weight`.
    {ATTRIBUTES_DOC}
        classes_: the classes, in the order of `predict_proba`'s columns.

    Example:
        >>> import scipy.sparse
        >>> x = scipy.sparse.eye_array(3, format="csr")
        >>> model = SparseMLPClassifier(random_state=0).fit(x, ["ant", "bee", "cow"])
        >>> model.predict(x).tolist()
        ['ant', 'bee', 'cow']
    """

    # The default is also that of an estimator which was pickled without one.
    class_weight: Mapping[Any, float] | Literal["balanced"] | None = None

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
        return self._model.predict(x, self._model.targets.predictions)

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
        return np.asarray(self._model.predict(x, decode))

    def _samples(self, x: Any, y: Any, weights: Any, classes: Any, is_partial: bool) -> Samples:
        if y.ndim == 1:
            check_classification_targets(y)
        samples = Samples.of(x, y, weights)
        if (given := self.class_weight) is None:
            return samples
        if y.ndim > 1:
            raise ValueError("class_weight needs one class a row. For labels, use sample_weight.")
        present, places = np.unique(y, return_inverse=True)
        if isinstance(given, Mapping):
            known = (classes, getattr(self, "classes_", None)) if is_partial else ()
            names = {*present, *(name for each in known if each is not None for name in each)}
            if (strange := given.keys() - names) and names - given.keys():
                raise ValueError(f"class_weight has {strange}, but the classes are {present}")
            factors = np.array([given.get(name, 1) for name in present], np.float64)
        elif isinstance(given, str) and given == "balanced":
            if is_partial:
                raise ValueError(
                    "class_weight='balanced' needs all the data, and partial_fit sees one chunk. "
                    "Pass a dict, such as sklearn.utils.compute_class_weight's for a sample."
                )
            totals = np.bincount(places, samples.weights)
            factors = totals[totals > 0].mean() / np.where(totals > 0, totals, 1)
        else:
            raise ValueError(f"class_weight must be a dict, 'balanced' or None, but is {given!r}")
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise ValueError(f"each class_weight must be finite and not negative, but got {given}")
        return Samples.of(samples.x, y, samples.weights * factors[places])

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
