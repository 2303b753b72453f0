"""Small problems for the scikit-learn estimators."""

import numpy as np
import pytest
import scipy.sparse as sp

from sparse_linear.sklearn import SparseMLPClassifier, SparseMLPRegressor

KINDS = [SparseMLPClassifier, SparseMLPRegressor]
STOPS_SHORT = pytest.mark.filterwarnings("ignore:training reached max_iter")


def topics(rows, features=60, seed=0, dtype=np.float64):
    """Rows of unit length. Four of their six words are from their class's third of the features."""
    random = np.random.default_rng(seed)
    y, third = np.arange(rows) % 3, features // 3
    own = y[:, None] * third + random.integers(third, size=(rows, 4))
    words = np.hstack([own, random.integers(features, size=(rows, 2))]).astype(np.int32)
    offsets = np.arange(rows + 1, dtype=np.int32) * 6
    values = np.full(words.size, 6**-0.5, dtype)
    x = sp.csr_array((values, words.ravel(), offsets), shape=(rows, features))
    x.sum_duplicates()
    return x, y


def quick(kind, **options):
    return kind(**{"hidden_layer_sizes": (8,), "max_iter": 4, "random_state": 0} | options)


def feed(model, x, y, **options):
    if isinstance(model, SparseMLPClassifier):
        options.setdefault("classes", [0, 1, 2])
    return model.partial_fit(x, y, **options)


def assert_same_weights(a, b):
    for ours, theirs in zip(a.coefs_ + a.intercepts_, b.coefs_ + b.intercepts_, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def pending_steps(model):
    network = model._model.network
    return network._optimizer.pending_steps(network._weights[0])
