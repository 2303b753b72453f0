"""The benchmarks, run small. Nothing here asserts a time."""

import itertools
import json
import math
import re
import sys

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import run_python

LIBSVM = b"1 1:0.5 3:2\n-1 2:1\n1 3:4\n"


@pytest.fixture
def run(script, monkeypatch, tmp_path):
    """Runs a benchmark in this process, and gives its JSON."""
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")  # or fair_start would set it for later tests

    def run(name, *arguments):
        options = ["--seconds=0.001", "--device=cpu", f"--json={tmp_path}/results.json"]
        monkeypatch.setattr(sys, "argv", [name, *arguments, *options])
        script(name).main()
        return json.loads((tmp_path / "results.json").read_text())

    return run


def test_loading_benchmark_checks_and_times_each_loader():
    printed = run_python("bench/loading.py", "--rows=300", "--seconds=0.01").stdout
    assert len(re.findall(r"(SparseLoader|loop|Dataset) +(300|3,000) ", printed)) == 5


def test_step_benchmark_runs_each_optimizer(tmp_path):
    options = ("--rows=8", "--seconds=0.01", "--device=cpu", f"--json={tmp_path}/results.json")
    assert "left out" not in run_python("bench/step.py", "onehot", *options).stdout
    means = json.loads((tmp_path / "results.json").read_text())["geometric_means"]
    assert list(means) == ["lazy Adam", "Adagrad", "AdamW"]


def test_throughput_reports_every_contender(script, tmp_path):
    data, results = tmp_path / "x.txt", tmp_path / "results.json"
    data.write_bytes(LIBSVM)
    options = ("--rows=8", "--seconds=0.01", "--device=cpu", f"--json={results}")
    printed = run_python("bench/throughput.py", "onehot", f"--data={data}", *options).stdout
    races = json.loads(results.read_text())["races"]
    assert [race["workload"] for race in races] == ["x.txt", "x.txt", "onehot", "onehot"]
    for race in races:
        seconds = {name: result["seconds"] for name, result in race["contenders"].items()}
        assert seconds.keys() == script("layers").CONTENDERS.keys()
        assert race["ratio"] == seconds[race["fastest_peer"]] / seconds["SparseLinear"]
    assert "geometric mean" in printed


@pytest.mark.parametrize("wrong", [math.nan, 1.01])
def test_benchmarks_stop_at_one_wrong_element(script, wrong):
    got = torch.ones(1000, 10)
    got[500, 5] = wrong
    with pytest.raises(RuntimeError, match="is wrong"):
        script("measure").require_close("it", got, np.ones((1000, 10)))


def test_variations_restore_their_settings(run, script):
    settings = lambda: script("report").machine(torch.device("cpu"))  # noqa: E731
    before, results = settings(), run("variations", "onehot", "--rows=8")
    sizes = {race["workload"]: (race["rows"], race["width"]) for race in results["races"]}
    assert (sizes["768 outputs"], sizes["64 rows"], sizes["bfloat16"]) == (
        (8, 768),
        (64, 64),
        (8, 64),
    )
    assert settings() == before


def test_density_and_its_chart(run, script):
    results = run("density", "--rows=8", "--features=300", "--width=4")
    panels = script("charts").figure_of(results).axes
    assert [axes.get_title() for axes in panels] == ["forward", "forward+backward"]
    assert list(panels[1].lines[1].get_ydata()) == results["sweeps"][1]["lines"]["dense GEMM"]


def test_a_loss_points_left_in_a_chart(script):
    about = {"workload": "w", "mode": "forward", "rows": 1}
    race = script("report").ranked(
        about, {"us": [2.0], "peer": [1.0], "nn.Linear": [8.0]}, {}, "us"
    )
    results = {"machine": script("report").machine(torch.device("cpu")), "races": [race]}
    (axes,) = script("charts").figure_of(results).axes
    assert [(bar.get_x(), bar.get_width()) for bar in axes.patches] == [(1, -0.5), (1, 3)]


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"races": []}', '{"sweeps": [1]}'])
def test_charts_refuse_other_files(script, monkeypatch, tmp_path, content):
    (tmp_path / "a.json").write_text(content)
    monkeypatch.setattr(sys, "argv", ["charts", f"{tmp_path}/a.json", f"{tmp_path}/a.png"])
    with pytest.raises(SystemExit, match="is not a benchmark's"):
        script("charts").main()


def test_scaling_grows_tenfold(run, script, monkeypatch):
    monkeypatch.setattr(script("measure"), "peak_bytes", lambda *_: None)
    entries, features = run("scaling", "--rows=1", "--features=500", "--width=2")["sweeps"]
    assert entries["points"] == pytest.approx([100, 1000, 10_000], rel=0.02)
    assert features["points"] == [500, 5000, 50_000]


def test_limits_count_whole_cache_lines(run, script):
    assert [row["workload"] for row in run("limits", "onehot", "--rows=8")["fractions"]] == [
        "onehot"
    ]
    x = sp.csr_array(([1.0] * 4, [0, 1, 1, 8], [0, 2, 4]), shape=(2, 9))
    load = script("workloads").Workload("", [x], width=10)
    assert script("limits").touched_bytes(load) == 3 * 64  # bytes 0 to 79, and 320 to 359


def test_soak_fails_on_growth(run, script, monkeypatch):
    megabytes = itertools.count()
    monkeypatch.setattr(script("soak"), "megabytes_in_use", lambda _: next(megabytes))
    with pytest.raises(SystemExit, match="memory grew by 9"):
        run("soak", "--steps=20")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_answers_may_be_rounded_and_no_more(script, dtype):
    want = np.linspace(1, 2, 100).reshape(10, 10)
    script("measure").require_close("it", torch.tensor(want).to(dtype), want)
    with pytest.raises(RuntimeError, match="is wrong"):
        script("measure").require_close("it", torch.tensor(want * 1.03).to(dtype), want)


def test_a_spread_pairs_the_times_of_each_round(script):
    rounds = {"us": [1.0, 2.0, 4.0], "peer": [3.0, 2.0, 8.0], "slow": [9.0]}
    race = script("report").ranked({"rows": 1}, rounds, {}, "us")
    assert script("report").ratio_cell(race) == "2.00 (1.00-3.00)"
    assert race["contenders"]["peer"]["seconds_by_round"] == rounds["peer"]
    assert race["contenders"]["slow"]["spread"] is None


@pytest.mark.parametrize("features", [20, 5000])  # one for each way to find distinct columns
@pytest.mark.parametrize("width", [3, 4])
@pytest.mark.parametrize(("optimizer", "rule"), [("Adam", "SparseAdam"), ("Adagrad", "Adagrad")])
def test_compacted_steps_match_torch(script, features, width, optimizer, rule):
    shape = script("workloads").Shape(8, features, 5, width, skew=1.0)
    batches = script("workloads").synthetic("", shape, 3).batches
    start = (torch.randn(features, width) / 100, torch.zeros(width), torch.randn(8, width))
    expected = script("expected_update").ExpectedUpdate(batches, *start, 1e-3)
    for kind in script("compacted").COMPACTED_STEPS.values():
        step = kind(*start, optimizer, 1e-3)
        for x in batches:
            product = torch.from_numpy(x @ step.weight.numpy()) + step.bias
            torch.testing.assert_close(step(x), product)
        expected.require(rule, step.weight, step.bias)


def test_a_peer_that_does_not_update_is_left_out(run, script, monkeypatch, capsys):
    monkeypatch.setattr(script("compacted").WithBags, "_update", lambda *_: None)
    monkeypatch.setattr(script("layers").FusedTable, "can_hold", lambda _: False)
    run("step", "onehot", "--rows=8", "--batches=3")
    left_out = re.findall(r"(.*) is left out: the update", capsys.readouterr().out)
    assert left_out == ["compacted, EmbeddingBag"] * 2


def test_text_contenders_learn_the_same_model(run, tmp_path):
    sp.save_npz(tmp_path / "x.npz", sp.random_array((200, 500), density=0.02, rng=0))
    np.save(tmp_path / "y.npy", np.arange(200) % 3)
    results = run("text", f"--data={tmp_path}", "--rounds=1")["contenders"]
    assert list(results) == ["SparseLinear", "EmbeddingBag", "sparse.mm", "nn.Linear"]
    assert all(result["gap_in_loss"] < 1e-4 for result in results.values())


def test_logistic_runs_without_vowpal_wabbit(run, script, monkeypatch, capsys):
    monkeypatch.setattr(script("vowpal"), "is_installed", lambda: False)
    results = run("logistic", "--rows=3000", "--batch-size=256", "--rounds=1")["contenders"]
    assert "Vowpal Wabbit is left out" in capsys.readouterr().out
    assert all(result["log_loss"] < math.log(2) for result in results.values())
    assert results["SGDClassifier"]["reached_in"].keys() == script("logistic").OPTIMIZERS.keys()
