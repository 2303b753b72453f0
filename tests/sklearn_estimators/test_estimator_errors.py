"""Bad parameters, bad input and divergence give clear errors, and leave the model as it was."""

import copy
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from estimator_data import KINDS, STOPS_SHORT, assert_same_weights, feed, quick, topics
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from sparse_linear.sklearn import SparseMLPClassifier, SparseMLPRegressor
from sparse_linear.sklearn._model import Model

pytestmark = STOPS_SHORT
each_kind = pytest.mark.parametrize("kind", KINDS)
X, Y = topics(30, dtype=np.float32)
BAD_PARAMETERS = {
    "hidden_layer_sizes": [(4, 0), 2.5, "8", None],
    "activation": ["gelu"],
    "alpha": [-1, np.nan],
    "batch_size": [0, 1.5, "all"],
    "learning_rate_init": [0, np.inf],
    "max_iter": [0],
    "shuffle": ["no"],
    "validation_fraction": [1],
    "beta_2": [1],
    "epsilon": [0],
    "n_iter_no_change": [0],
}


@pytest.mark.parametrize("name", BAD_PARAMETERS)
def test_a_bad_parameter_is_named(name):
    for value in BAD_PARAMETERS[name]:
        with pytest.raises(ValueError, match=f"{name} must be"):
            SparseMLPClassifier(**{name: value}).fit(X, Y)


@each_kind
@pytest.mark.parametrize("method", ["fit", "warm", "partial_fit"])
@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ({"X": X * np.nan}, {}, "X contains NaN"),
        ({"y": np.where(Y, Y, np.nan)}, {}, "y contains NaN"),
        ({"X": np.ma.masked_equal(X.toarray(), 0)}, {}, "X has masked values"),
        ({"y": np.ma.masked_equal(Y, 0)}, {}, "y has masked values"),
        ({"sample_weight": np.ma.masked_equal(Y, 1)}, {}, "sample_weight has masked values"),
        ({"X": pd.DataFrame(X.toarray()).astype(pd.SparseDtype(float, 1))}, {}, "fill value is 1"),
        ({"X": pd.DataFrame(X.toarray()).astype(pd.SparseDtype(float))}, {}, "fill value is nan"),
        ({"sample_weight": Y - 1}, {}, "must not be negative, but is -1.0 in row 0"),
        ({"sample_weight": 0 * Y}, {}, "every sample_weight is zero"),
        ({"sample_weight": Y * np.nan}, {}, "sample_weight contains NaN"),
        ({"X": sp.vstack([X[:27], X[27:] * 1e30])}, {"batch_size": 5}, "diverged"),
        ({}, {"learning_rate_init": 1e30, "max_iter": 1}, "diverged"),
        ({}, {"learning_rate_init": 1e30, "batch_size": 5}, "diverged"),
    ],
)
def test_a_failed_call_loses_nothing(kind, method, given, options, message):
    model = quick(kind, warm_start=method == "warm").fit(X, Y)
    twin = copy.deepcopy(model)
    call = getattr(model.set_params(**options), "fit" if method == "warm" else method)
    with pytest.raises(ValueError, match=message):
        call(**{"X": X, "y": Y} | given)
    model.set_params(**twin.get_params())
    assert_same_weights(feed(model, X, Y), feed(twin, X, Y))
    assert model.loss_curve_ == twin.loss_curve_


def test_a_failed_fit_keeps_the_features_and_the_classes():
    model = quick(SparseMLPClassifier, learning_rate_init=1e30)
    with pytest.raises(ValueError, match="diverged"):
        model.fit(X, Y)
    assert vars(model) == model.get_params()
    with pytest.raises(NotFittedError):
        model.predict(X)
    model.set_params(learning_rate_init="auto").fit(X, Y)
    with pytest.raises(ValueError, match="diverged"):
        model.fit(X[:, :9] * 1e30, Y + 5)
    assert (model.n_features_in_, model.classes_.tolist()) == (60, [0, 1, 2])


@pytest.mark.parametrize(
    ("kind", "y", "options", "message"),
    [
        (SparseMLPClassifier, Y + 1, {}, r"classes that the model does not: \[3\]"),
        (SparseMLPClassifier, Y.astype(str), {}, "classes that the model does not"),
        (SparseMLPClassifier, Y, {"classes": [0, 1, 2, 3]}, "`classes` must stay"),
        (SparseMLPClassifier, np.eye(3)[Y], {}, r"y must have shape \(30,\)"),
        (SparseMLPRegressor, np.eye(3)[Y], {}, "y has 3 columns, but the model was fitted with 1"),
    ],
)
def test_a_later_chunk_must_match_the_first(kind, y, options, message):
    model, twin = (feed(quick(kind), X, Y) for _ in range(2))
    with pytest.raises(ValueError, match=message):
        model.partial_fit(X, y, **options)
    assert_same_weights(feed(model, X, Y), feed(twin, X, Y))


def test_targets_that_a_classifier_cannot_take():
    model = quick(SparseMLPClassifier)
    with pytest.raises(ValueError, match="needs `classes`"):
        model.partial_fit(X, Y)
    with pytest.raises(ValueError, match="two classes"):
        model.fit(X, 0 * Y)
    for y in (np.stack([Y, Y], axis=1), 2 * np.eye(3)[Y] - 1, sp.csr_array(2 * np.eye(3)[Y])):
        with pytest.raises(ValueError, match="only 0 and 1"):
            model.fit(X, y)


@each_kind
@pytest.mark.parametrize("form", [sp.csr_array, sp.coo_array])
def test_too_many_columns_are_refused_before_anything_is_allocated(kind, form):
    wide = form(([1.0], ([0], [5])), shape=(30, 2**31))
    tracemalloc.start()
    try:
        for x, y in ((wide, Y), (X, wide)):
            for call in (kind.fit, feed):
                with pytest.raises(ValueError, match="the limit is 2,147,483,647"):
                    call(quick(kind), x, y)
        assert tracemalloc.get_traced_memory()[1] < 1e7
    finally:
        tracemalloc.stop()


def test_parameters_that_do_not_suit_the_call():
    with pytest.raises(ValueError, match="cannot go on with"):
        feed(quick(SparseMLPRegressor).fit(X, Y).set_params(activation="tanh"), X, Y)
    with pytest.raises(ValueError, match="needs 2 validation rows"):
        quick(SparseMLPRegressor, early_stopping=True).fit(X[:9], Y[:9])
    assert not hasattr(quick(SparseMLPRegressor, early_stopping=True), "partial_fit")


def test_a_model_that_has_not_learned_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter=4") as caught:
        quick(SparseMLPRegressor).fit(X, Y)
    assert caught[0].filename == __file__
    with pytest.warns(ConvergenceWarning, match="far worse than the 0.5 of guessing"):
        quick(SparseMLPRegressor, learning_rate_init=100, tol=1e30, max_iter=50).fit(X, Y)


def test_a_prediction_that_overflows_is_refused():
    with pytest.raises(ValueError, match="float32 outputs overflow"):
        quick(SparseMLPClassifier).fit(X, Y).predict(X.astype(np.float64) * 1e300)


@each_kind
def test_writing_to_the_copied_weights_is_refused(kind):
    model = quick(kind).fit(X, Y)
    for array in model.coefs_ + model.intercepts_:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


def test_ctrl_c_keeps_the_epochs_so_far(monkeypatch):
    want, epoch = quick(SparseMLPClassifier, max_iter=2).fit(X, Y), Model.epoch

    def interrupted(self, *arguments):
        if len(self.losses) == 2:
            raise KeyboardInterrupt
        return epoch(self, *arguments)

    monkeypatch.setattr(Model, "epoch", interrupted)
    model = quick(SparseMLPClassifier)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    assert model.n_iter_ == 2
    np.testing.assert_array_equal(model.predict(X), want.predict(X))
    assert_same_weights(model, want)
