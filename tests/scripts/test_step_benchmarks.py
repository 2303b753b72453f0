"""The benchmarks of replayed and deferred steps. test_gpu_check.py runs them whole."""

import argparse
import itertools

import numpy as np
import pytest
import torch

CPU = torch.device("cpu")
OPTIONS = argparse.Namespace(device=CPU, seconds=0.001)


@pytest.fixture
def ragged(script):
    shape = script("harness.workloads").Shape(8, 300, 5, 3, skew=1.0, ragged=True)
    return script("harness.workloads").synthetic("", shape, 4)


def test_thinned_batches_keep_as_many_entries_as_the_smallest(script, ragged):
    thinned = script("harness.workloads").with_equal_entries(ragged).batches
    assert len({x.nnz for x in ragged.batches}) > 1
    assert {x.nnz for x in thinned} == {min(x.nnz for x in ragged.batches)}
    for x, whole in zip(thinned, ragged.batches, strict=True):
        np.testing.assert_array_equal(x.toarray(), whole.toarray() * (x.toarray() != 0))


def test_a_replay_of_a_stale_batch_is_caught(script, ragged, monkeypatch, capsys):
    load, layers = script("harness.workloads").with_equal_entries(ragged), script("peers.layers")
    pairs = {("AdamW", "EmbeddingBag"), ("AdamW", "addmm CSR")}
    monkeypatch.setattr(layers.EmbeddingBag, "refill", lambda *_: None)
    trials = script("parts.replay").race(load, "AdamW", pairs, OPTIONS)["trial_seconds"]
    assert [name for name in trials if "replayed" in name] == ["addmm CSR, replayed"]
    assert "EmbeddingBag, replayed is left out: the update" in capsys.readouterr().out

    monkeypatch.setattr(layers.Ours, "refill", lambda *_: None)
    with pytest.raises(RuntimeError, match="the update of its weight is wrong"):
        script("parts.replay").race(load, "AdamW", pairs, OPTIONS)


def test_a_peer_that_cannot_be_replayed_fails_in_its_own_process(script, capsys):
    pairs = [("AdamW", "EmbeddingBag"), ("AdamW", "addmm + SciPy")]
    assert script("parts.replay").those_that_replay(pairs, CPU) == {pairs[0]}
    assert "addmm + SciPy, replayed with AdamW, is left out" in capsys.readouterr().out


def test_the_rule_of_fbgemms_adam(script, ragged):
    weight, upstream = torch.randn(300, 3) / 100, torch.randn(8, 3) / 100
    module = script("harness.expected_update")
    expected = module.ExpectedUpdate(ragged.batches, weight, weight[0], upstream, 1e-3)
    bias, first, second = weight[0].clone(), torch.zeros(300, 3), torch.zeros(300, 3)
    of_bias = torch.optim.Adam([bias], eps=1e-3)
    for step, x in enumerate(ragged.batches, 1):
        rows = np.unique(x.indices)
        gradient = torch.from_numpy(x.T @ upstream.numpy())[rows]
        first[rows] = 0.9 * first[rows] + 0.1 * gradient
        second[rows] = 0.999 * second[rows] + 0.001 * gradient**2
        root = (second[rows] / (1 - 0.999**step)).sqrt()
        weight[rows] -= 1e-3 * first[rows] / (1 - 0.9**step) / (root + 1e-3)
        bias.grad = upstream.sum(0)
        of_bias.step()
    expected.require(module.FBGEMM_ADAM, weight, bias)
    with pytest.raises(RuntimeError, match="is wrong"):
        expected.require("SparseAdam", weight, bias)


def test_the_fit_recovers_planted_costs(script):
    points = []
    for features, width, touched in itertools.product([2**14, 2**21], [16, 128], [2**8, 2**13]):
        product, seconds_a_byte = 1e-4 + 1e-9 * touched, 2e-12
        deferring = 3e7 + touched * (400 + 2.5 * 4 * width)
        sizes = {"features": features, "width": width, "touched": touched}
        costs = {"dense": 4 * features * width, "deferred": deferring}
        points.append(sizes | {name: product + n * seconds_a_byte for name, n in costs.items()})
    fit = script("parts.deferral_costs").fitted_costs
    assert fit(points) == pytest.approx({"a step": 3e7, "a row": 400, "a byte": 2.5})
    assert fit([each for each in points if each["width"] == 16]) is None
