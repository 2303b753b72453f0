"""The estimators among scikit-learn's tools, PyTorch's modes, threads and pickles."""

import doctest
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from estimator_data import (
    KINDS,
    STOPS_SHORT,
    assert_same_weights,
    feed,
    pending_steps,
    quick,
    topics,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import run_python

from sparse_linear.sklearn import SparseMLPClassifier, _samples

pytestmark = STOPS_SHORT
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")  # some X is unscaled
@parametrize_with_checks([kind(max_iter=30) for kind in KINDS])
@pytest.mark.slow
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_importing_needs_scikit_learn_only_by_name():
    code = """if True:
        import sys, sparse_linear
        assert "sklearn" not in sys.modules and "sparse_linear.sklearn" not in sys.modules
        sys.modules["sklearn"] = None
        import sparse_linear.sklearn
    """
    assert 'pip install ".[sklearn]"' in run_python("-c", code, check=False).stderr


@each_kind
def test_the_example_in_the_docstring(kind):
    (example,) = doctest.DocTestFinder(recurse=False).find(kind, globs={kind.__name__: kind})
    assert doctest.DocTestRunner().run(example) == (0, 4)


@pytest.mark.slow
def test_a_grid_search_over_a_pipeline_in_other_processes():
    texts = ["the cat purred", "the dog barked", "a cat slept", "a dog ran"] * 5
    labels = ["cat", "dog"] * 10
    pipeline = make_pipeline(TfidfVectorizer(), quick(SparseMLPClassifier, max_iter=30))
    grid = {"sparsemlpclassifier__hidden_layer_sizes": [(), (8,)]}
    try:
        search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise")
        search.fit(texts, labels)
    finally:
        joblib.externals.loky.get_reusable_executor().shutdown()
    assert search.cv_results_["mean_test_score"].tolist() == [1, 1]
    assert search.predict(["my dog", "my cat"]).tolist() == ["dog", "cat"]


@pytest.mark.parametrize(
    "convert",
    [
        sp.csc_matrix,
        sp.coo_array,
        sp.csr_array.toarray,
        lambda x: pd.DataFrame(x.toarray()).add_prefix("word"),
    ],
)
def test_every_format_gives_the_same_model(convert):
    x, y = topics(30)
    want, got = (quick(SparseMLPClassifier).fit(given, y) for given in (x, convert(x)))
    assert_same_weights(got, want)
    np.testing.assert_array_equal(got.predict_proba(convert(x)), want.predict_proba(x))


@each_kind
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), "meta"]
)
def test_pytorchs_modes_and_random_state_neither_matter_nor_change(kind, mode):
    x, y = topics(30, dtype=np.float32)
    want = feed(quick(kind).fit(x, y), x, y)
    before = torch.manual_seed(1).get_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device(mode) if mode == "meta" else mode():
            got = feed(pickle.loads(pickle.dumps(quick(kind).fit(x, y))), x, y)
            np.testing.assert_array_equal(got.predict(x), want.predict(x))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_weights(feed(got, x, y), feed(want, x, y))
    assert torch.equal(torch.get_rng_state(), before)


def test_fits_in_threads_follow_their_own_seeds():
    x, y = topics(60, 30_000)

    def fit(seed):
        return quick(SparseMLPClassifier, batch_size=10, random_state=seed).fit(x, y)

    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(fit, [0, 1, 0]))
    for model, seed in zip(models, [0, 1, 0], strict=True):
        assert_same_weights(model, fit(seed))
    assert not np.array_equal(models[0].coefs_[1], models[1].coefs_[1])


@each_kind
def test_a_pickle_goes_on_as_its_original_does_and_both_keep_deferring(kind):
    x, y = topics(80, 30_000)
    model = feed(quick(kind), x[:10], y[:10])
    for start in range(10, 80, 10):
        assert pending_steps(model) > 0
        twin = pickle.loads(pickle.dumps(model))
        for each in (model, twin):
            feed(each, x[start : start + 10], y[start : start + 10])
            assert pending_steps(each) > 0
        assert model.loss_curve_ == twin.loss_curve_
    assert_same_weights(model, twin)


@each_kind
def test_a_model_mapped_from_a_file_trains_on(kind, tmp_path):
    x, y = topics(30)
    model = quick(kind, batch_size=7).fit(x, y)
    joblib.dump(model, tmp_path / "model")
    assert_same_weights(feed(joblib.load(tmp_path / "model", "r"), x, y), feed(model, x, y))


@pytest.mark.parametrize("labels", ["one", "many"])
def test_blocks_do_not_change_predictions_or_scores(labels, monkeypatch):
    x, y = topics(50)
    y = y if labels == "one" else sp.csr_array(np.eye(3)[y])
    model = quick(SparseMLPClassifier, max_iter=40, early_stopping=True).fit(x, y)
    scores, probabilities, chosen = (
        model.validation_scores_,
        model.predict_proba(x),
        model.predict(x),
    )
    monkeypatch.setattr(_samples, "_ELEMENTS_IN_A_BLOCK", 24)
    assert model.fit(x, y).validation_scores_ == scores
    for given in (x, x.toarray()):
        np.testing.assert_allclose(model.predict_proba(given), probabilities, rtol=1e-12)
        assert (model.predict(given) != chosen).sum() == 0


def test_verbose_shows_a_bar(capsys, monkeypatch):
    x, y = topics(30)
    quick(SparseMLPClassifier).fit(x, y)
    assert capsys.readouterr() == ("", "")
    model = quick(SparseMLPClassifier, verbose=True, batch_size=10).fit(x, y)
    last = capsys.readouterr().err.split("\r")[-1]
    assert "12/12" in last
    assert f"epoch 4, loss {model.loss_:.4g}" in last
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with pytest.raises(ImportError, match="pip install tqdm"):
        model.fit(x, y)


def test_the_benchmark(script, tmp_path, monkeypatch, capsys):
    x, y = topics(600)
    sp.save_npz(tmp_path / "x.npz", x.ceil())
    np.save(tmp_path / "y.npy", y)
    arguments = f"--epochs 3 --width 8 --threads 1 --json {tmp_path / 'out'} --data {tmp_path}"
    monkeypatch.setattr(sys, "argv", ["estimators.py", *arguments.split()])
    script("parts.estimators").main()
    saved = json.loads((tmp_path / "out").read_text())
    ours, peer = (saved["contenders"][name] for name in ("SparseMLPClassifier", "MLPClassifier"))
    assert saved["goal"] == pytest.approx(peer["best_accuracy"] - 0.005)
    assert ours["curve"][ours["epochs_to_goal"] - 1][1] >= saved["goal"]
    assert "MLPClassifier at 0.005" in capsys.readouterr().out
