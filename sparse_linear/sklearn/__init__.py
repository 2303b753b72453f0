"""Estimators for scikit-learn. `import sparse_linear` does not import this package."""

try:
    from sklearn.utils.validation import validate_data as _validate_data  # noqa: F401
except ImportError as error:
    raise ImportError(
        "sparse_linear.sklearn needs scikit-learn 1.6 or later. "
        'In sparse_linear\'s source folder, run: pip install ".[sklearn]"'
    ) from error

from sparse_linear._core.names import publish
from sparse_linear.sklearn import _model, _network, _targets
from sparse_linear.sklearn._classifier import SparseMLPClassifier
from sparse_linear.sklearn._regressor import SparseMLPRegressor

__all__ = ["SparseMLPClassifier", "SparseMLPRegressor"]

publish(
    __name__,
    *(_model.Model, _network.Layers, _network.Network),
    *(_targets.Classes, _targets.Labels, _targets.Numbers, _targets.Spread),
)
