"""What the estimators learn, and that their parameters mean what MLPClassifier's do."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from estimator_data import (
    KINDS,
    STOPS_SHORT,
    assert_same_weights,
    feed,
    pending_steps,
    quick,
    topics,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier

from sparse_linear.sklearn import SparseMLPClassifier, SparseMLPRegressor, _base
from sparse_linear.sklearn._samples import Samples

pytestmark = STOPS_SHORT
each_kind = pytest.mark.parametrize("kind", KINDS)
each_depth = pytest.mark.parametrize("hidden", [(), (100,)])


@each_kind
@each_depth
def test_the_defaults_learn_from_60_rows(kind, hidden):
    seen, fresh = topics(60, 30), topics(300, 30, seed=1)
    model = kind(hidden, random_state=0).fit(*seen)
    exact = (LinearRegression() if kind is SparseMLPRegressor else LogisticRegression()).fit(*seen)
    assert model.score(*seen) > exact.score(*seen) - 0.01 > 0.85
    assert model.score(*fresh) > exact.score(*fresh) - 0.05 > 0.65


@each_depth
def test_the_defaults_learn_from_large_counts(hidden):
    x, y = topics(60, 30)
    assert SparseMLPClassifier(hidden, random_state=0).fit(500 * x, y).score(500 * x, y) == 1


@pytest.mark.extended
def test_the_defaults_learn_from_a_million_rows_that_could_not_be_dense():
    x, y = topics(1_000_000, 300_000, dtype=np.float32)
    model = SparseMLPClassifier((), max_iter=1, random_state=0).fit(x, y)
    assert model.score(*topics(3000, 300_000, seed=1)) > 0.95


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize(
    ("activation", "labels"),
    [("relu", "three"), ("tanh", "two"), ("logistic", "many"), ("identity", "three")],
)
def test_from_the_same_start_it_takes_mlpclassifiers_steps(activation, labels, monkeypatch):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(25, 6)), np.arange(25) % 3
    y = {"three": y, "two": y == 0, "many": random.integers(2, size=(25, 4))}[labels]
    options = {"alpha": 0.3, "batch_size": 10, "learning_rate_init": 0.02, "beta_1": 0.8}
    # The two add epsilon on different sides of the bias correction.
    options |= {"beta_2": 0.95, "epsilon": 1e-14, "shuffle": False, "max_iter": 5}
    starts, network = [], _base.Network
    monkeypatch.setattr(_base, "Network", lambda *a: starts.append(a[0]) or network(*a))
    ours = SparseMLPClassifier((5, 4), activation, random_state=0, **options).fit(x, y)
    theirs = MLPClassifier((5, 4), activation, warm_start=True, **options).fit(x, y)
    theirs.coefs_, theirs.intercepts_ = starts[0]
    theirs.fit(x, y)
    assert_allclose(ours.loss_curve_, theirs.loss_curve_[5:], rtol=1e-8)
    assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), rtol=1e-7)
    assert_allclose(ours.coefs_[0], theirs.coefs_[0], atol=1e-8)
    assert_array_equal(ours.predict(x), theirs.predict(x))
    for name in ("n_iter_", "n_layers_", "n_outputs_", "out_activation_"):
        assert getattr(ours, name) == getattr(theirs, name)


@pytest.mark.usefixtures("defer_small_weights")
def test_rows_that_few_batches_touch_are_penalized_in_full():
    x, y = topics(400, 600)
    options = {"alpha": 0.1, "batch_size": 40, "learning_rate_init": 0.01, "n_iter_no_change": 80}
    model = SparseMLPRegressor((), max_iter=80, random_state=0, **options).fit(x, y)
    assert pending_steps(model) > 0
    want, weaker = (Ridge(alpha).fit(x.toarray(), y).coef_ for alpha in (1.0, 0.5))  # ten batches
    assert np.linalg.norm(model.coefs_[0][:, 0] - want) < np.linalg.norm(weaker - want) / 4


def error_of(model, x, y, weights=None, batches=5):
    """From the optimum, as a share of its size. Each batch pays the whole penalty."""
    strength = model.alpha * batches
    exact = Ridge(strength, tol=1e-9)
    if isinstance(model, SparseMLPClassifier):
        exact = LogisticRegression(C=1 / strength, tol=1e-9)
    want = np.atleast_2d(exact.fit(x, y, weights).coef_).T
    return np.linalg.norm(model.coefs_[0] - want) / np.linalg.norm(want)


@each_kind
@pytest.mark.parametrize(
    ("alpha", "rate", "weight"),
    [(10, "auto", 1), (1e3, "auto", 1), (10, 0.01, 1), (1, "auto", 0.1)],
)
def test_a_strong_penalty_reaches_its_optimum(kind, alpha, rate, weight):
    x, y = topics(1000, 3000)
    weights = weight * np.random.default_rng(0).uniform(0.5, 1.5, 1000)
    model = kind((), alpha=alpha, learning_rate_init=rate, random_state=0).fit(x, y, weights)
    assert error_of(model, x, y, weights) < 0.1


def test_momentum_does_not_end_a_fit_of_one_batch_far_from_the_optimum():
    x, y = topics(150)
    model = SparseMLPClassifier((), alpha=1, random_state=0).fit(x, y)
    assert error_of(model, x, y, batches=1) < 0.05


def test_a_warm_start_reaches_the_optimum_of_another_penalty_or_other_targets():
    x, y = topics(1000, 3000)
    model = SparseMLPClassifier((), alpha=100, warm_start=True, random_state=0).fit(x, y)
    assert error_of(model.set_params(alpha=1).fit(x, y), x, y) < 0.05
    assert error_of(model.fit(x, 2 - y), x, 2 - y) < 0.05


@pytest.mark.usefixtures("defer_small_weights")
def test_a_feature_that_never_comes_again_still_pays():
    x, y = topics(30)
    model = feed(SparseMLPClassifier((), alpha=1, random_state=0), x, y)
    before, others = np.abs(model.coefs_[0][:30]).max(), x.multiply(np.arange(60) >= 30)
    others = sp.csr_array(others.toarray())
    for _ in range(100):
        feed(model, others, y)
    assert np.abs(model.coefs_[0][:30]).max() < before / 20


@each_depth
@pytest.mark.parametrize("outliers", [[1e4], [-1e12], [1e4, -1e4, 1e6]], ids=str)
@pytest.mark.parametrize("when", [0, 30])
def test_a_few_outliers_do_not_undo_a_stream(hidden, outliers, when):
    x, y = topics(200)
    spoiled = np.concatenate([outliers, y[len(outliers) :]])
    model = SparseMLPRegressor(hidden, random_state=0)
    for call in range(50):
        model.partial_fit(x, spoiled if call == when else y)
        assert call < 30 or model.score(x, y) > 0.8


def test_rare_large_targets_are_learned_in_full():
    x, y = topics(200)
    x, y = sp.hstack([x, sp.eye_array(200, 1)]), y + 1e4 * (np.arange(200) == 0)
    streamed = SparseMLPRegressor(random_state=0)
    for _ in range(150):
        streamed.partial_fit(x, y)
    for model in (streamed, SparseMLPRegressor(random_state=0).fit(x, y)):
        assert model.predict(x)[0] == pytest.approx(1e4, rel=0.02)


def test_integer_categoricals_are_read_by_value():
    x = pd.DataFrame({"size": [7, 3, 9] * 5, "other": np.linspace(0, 1, 15)})
    y, framed = pd.Series([70, 30, 90] * 5), x.astype({"size": "category"})
    for kind in KINDS:
        got, want = quick(kind).fit(framed, y.astype("category")), quick(kind).fit(x, y)
        assert_array_equal(got.predict(x[2:3].astype("category")), want.predict(x[2:3]))
        assert_same_weights(got, want)


def test_a_repeated_label_counts_once():
    x, y = topics(30)
    repeated = sp.csr_array((np.ones(60), y.repeat(2), np.arange(31) * 2))
    assert_same_weights(*(quick(SparseMLPClassifier).fit(x, t) for t in (repeated, np.eye(3)[y])))


def test_features_that_were_never_seen_do_not_count():
    x, y = topics(30)
    model = quick(SparseMLPClassifier).fit(sp.hstack([x, sp.csr_array((30, 1))]), y)
    assert_array_equal(model.coefs_[0][-1], 0)


@pytest.mark.parametrize("names", [np.array, pd.Series, pd.Categorical])
def test_classes_may_be_strings(names):
    x, y = topics(30)
    y = np.array(["pear", "fig", "apple"])[y]
    model = quick(SparseMLPClassifier, max_iter=40).fit(x, names(y))
    assert model.classes_.tolist() == ["apple", "fig", "pear"]
    assert_array_equal(model.predict(x), y)
    assert_allclose(np.exp(model.predict_log_proba(x)), model.predict_proba(x))


@pytest.mark.parametrize("form", [np.array, sp.csr_matrix, sp.csr_array])
def test_many_labels(form):
    x, y = topics(60)
    labels = np.stack([y == 0, y > 0, y == 2, y < 0], axis=1)
    model = SparseMLPClassifier(max_iter=40, random_state=0).fit(x, form(labels))
    got = model.predict(x)
    assert type(got) is type(form(labels))
    assert_array_equal(sp.csr_array(got).toarray(), labels)
    assert_array_equal(model.predict_proba(x) > 0.5, labels)
    assert model.partial_fit(x, labels).classes_.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("hidden", [(), (8,)])
def test_the_units_of_each_target_do_not_matter(hidden):
    x, y = topics(60, dtype=np.float32)
    y = np.stack([y, y == 1, -y, 0 * y], axis=1)
    scale, offset = np.array([1e-200, 1e200, 1, 1]), np.array([0, 0, 1e9, 0.1])
    plain, model = (
        quick(SparseMLPRegressor, hidden_layer_sizes=hidden, max_iter=30).fit(x, target)
        for target in (y, y * scale + offset)
    )
    assert_allclose((model.predict(x) - offset) / scale, plain.predict(x), atol=1e-4)
    assert_array_equal(model.predict(x)[:, 3], 0.1)
    last = x if not hidden else np.maximum(x @ model.coefs_[0] + model.intercepts_[0], 0)
    by_hand = last @ model.coefs_[-1] + model.intercepts_[-1]
    assert_allclose((by_hand - offset) / scale, plain.predict(x), atol=1e-4)


@each_depth
def test_a_stream_whose_first_rows_hide_the_scale(hidden):
    x, y = topics(3000)
    y = 5e6 + 1e5 * y + np.random.default_rng(0).normal(size=3000)
    model = SparseMLPRegressor(hidden, random_state=0)
    for rows in ([0], [3], *np.arange(3000).reshape(-1, 30)):
        model.partial_fit(x[rows], y[rows])
    assert model.score(x, y) > 0.85


def test_new_units_leave_the_predictions_as_they_were():
    x, y = topics(30)
    model = quick(SparseMLPRegressor).fit(x, y)
    before = model.predict(x)
    model.set_params(learning_rate_init=1e-15).partial_fit(x, 100 * y + 50)
    assert_allclose(model.predict(x), before, atol=1e-9)


@each_kind
def test_partial_fit_and_warm_start_go_on_as_one_fit_does(kind):
    x, y = topics(40)
    whole, by_epoch = quick(kind, batch_size=16).fit(x, y), quick(kind, batch_size=16)
    for _ in range(4):
        feed(by_epoch, x, y)
    warm = quick(kind, batch_size=16, max_iter=2, warm_start=True).fit(x, y).fit(x, y)
    for model, epochs in ((by_epoch, 1), (warm, 2)):
        assert_same_weights(model, whole)
        assert (model.loss_curve_, model.t_, model.n_iter_) == (whole.loss_curve_, 160, epochs)


@each_kind
def test_rows_of_weight_zero_are_left_out(kind):
    x, y = topics(40)
    weights = np.arange(40) % 4
    kept, model = weights > 0, quick(kind, batch_size=7)
    want = quick(kind, batch_size=7).fit(x[kept], y[kept], weights[kept])
    assert_same_weights(model.fit(x, y, weights), want)


def test_weights_count_across_calls():
    model = SparseMLPClassifier((), learning_rate_init=0.05, random_state=0)
    for _ in range(100):
        model.partial_fit([[1.0]], [0], [0, 1], [1]).partial_fit([[1.0]], [1], None, [4])
    assert model.predict_proba([[1.0]])[0, 1] == pytest.approx(0.8, abs=0.03)


def test_fit_stops_when_progress_ends():
    model = quick(SparseMLPClassifier, max_iter=50, tol=10, n_iter_no_change=3).fit(*topics(30))
    assert (model.n_iter_, model.best_loss_) == (5, min(model.loss_curve_))
    assert model.validation_scores_ is model.best_validation_score_ is None


@each_kind
def test_early_stopping_keeps_the_best_epoch(kind):
    x, y = topics(120, 300)
    random = np.random.default_rng(0)
    y, weights = random.permutation(y), random.uniform(1, 3, 120)
    model = quick(kind, max_iter=100, early_stopping=True, validation_fraction=0.3)
    model.fit(x, y, weights)
    by_class = kind is SparseMLPClassifier
    held = Samples.of(x, y, None).split(0.3, model._model.split_seed, by_class=by_class)[1].rows
    assert len(model.validation_scores_) == model.n_iter_ < 100
    assert model.t_ == 84 * model.n_iter_
    assert model.best_validation_score_ == max(model.validation_scores_)
    assert model.best_validation_score_ > model.validation_scores_[-1]
    score = model.score(x[held], y[held], weights[held])
    assert score == pytest.approx(model.best_validation_score_)


def test_the_split_gives_each_class_its_share_and_spares_a_lone_row():
    y = np.repeat([0, 1, 2], [79, 20, 1])
    train, held = Samples.of(np.ones((100, 1)), y, None).split(0.1, 0, by_class=True)
    assert np.bincount(y[held.rows], minlength=3).tolist() == [8, 2, 0]
    assert sorted([*train.rows, *held.rows]) == list(range(100))


def test_early_stopping_waits_for_the_first_row_with_every_label_right():
    x, y = topics(90)
    labels = np.eye(3)[y]
    model = quick(SparseMLPClassifier, max_iter=100, early_stopping=True, n_iter_no_change=2)
    model.fit(x, labels)
    assert model.validation_scores_[:4] == [0] * 4
    assert model.best_validation_score_ > 0


@pytest.mark.parametrize(
    ("class_weight", "weights"), [({"b": 5}, [1, 1, 1, 5]), ("balanced", [2 / 3] * 3 + [2])]
)
def test_class_weight_multiplies_sample_weight(class_weight, weights):
    x, y, options = np.eye(4), ["a", "a", "a", "b"], {"random_state": 0, "tol": 1}
    got = SparseMLPClassifier(class_weight=class_weight, **options).fit(x, y, 2)
    want = SparseMLPClassifier(**options).fit(x, y, 2 * np.array(weights))
    np.testing.assert_allclose(got.coefs_[0], want.coefs_[0], rtol=1e-9)
    for bad in ({"c": 2}, {"a": -1}, "even"):
        with pytest.raises(ValueError, match="class_weight"):
            SparseMLPClassifier(class_weight=bad).fit(x, y)
