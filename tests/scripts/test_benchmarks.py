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
from support import ROOT, run_python

LIBSVM = b"1 1:0.5 3:2\n-1 2:1\n1 3:4\n"


@pytest.fixture
def run(script, monkeypatch, tmp_path):
    """Runs a benchmark in this process, and gives its JSON."""

    def run(name, *arguments):
        options = ["--seconds=0.001", "--device=cpu", f"--json={tmp_path}/results.json"]
        monkeypatch.setattr(sys, "argv", [name, *arguments, *options])
        script(f"parts.{name}").main()
        return json.loads((tmp_path / "results.json").read_text())

    return run


def test_loading_benchmark_checks_and_times_each_loader():
    printed = run_python("bench/data.py", "loading", "--rows=300", "--seconds=0.01").stdout
    assert len(re.findall(r"(SparseLoader|loop|Dataset) +(300|3,000) ", printed)) == 5


def test_step_benchmark_runs_each_optimizer(tmp_path):
    options = ("--rows=8", "--seconds=0.01", "--device=cpu", f"--json={tmp_path}/results.json")
    assert "left out" not in run_python("bench/speed.py", "step", "onehot", *options).stdout
    means = json.loads((tmp_path / "results.json").read_text())["geometric_means"]
    assert list(means) == ["lazy Adam", "Adagrad", "AdamW"]


def test_throughput_reports_every_contender(script, tmp_path):
    data, results = tmp_path / "x.txt", tmp_path / "results.json"
    data.write_bytes(LIBSVM)
    options = ("--rows=8", "--seconds=0.01", "--device=cpu", f"--json={results}")
    printed = run_python("bench/speed.py", "product", "onehot", f"--data={data}", *options).stdout
    races = json.loads(results.read_text())["races"]
    assert [race["workload"] for race in races] == ["x.txt", "x.txt", "onehot", "onehot"]
    for race in races:
        seconds = {name: result["seconds"] for name, result in race["contenders"].items()}
        assert seconds.keys() == script("peers.layers").CONTENDERS.keys()
        assert race["ratio"] == seconds[race["fastest_peer"]] / seconds["SparseLinear"]
    assert "Geometric mean" in printed


@pytest.mark.parametrize("wrong", [math.nan, 1.01])
def test_benchmarks_stop_at_one_wrong_element(script, wrong):
    got = torch.ones(1000, 10)
    got[500, 5] = wrong
    with pytest.raises(RuntimeError, match="is wrong"):
        script("harness.measure").require_close("it", got, np.ones((1000, 10)))


def test_a_peer_with_a_cold_start_stays_in_the_race_and_a_very_slow_one_leaves(script):
    times = {"ours": [0.001] * 3, "cold": [0.07, 0.07, 0.008], "slow": [9.0] * 3}
    timers = {name: iter(seconds).__next__ for name, seconds in times.items()}
    assert script("harness.measure").in_turns(timers, 3) == times | {"slow": [9.0]}


def test_variations_restore_their_settings(run, script):
    settings = lambda: script("harness.report").machine(torch.device("cpu"))  # noqa: E731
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
    panels = script("harness.charts").figure_of(results).axes
    assert [axes.get_title() for axes in panels] == ["forward", "forward+backward"]
    assert list(panels[1].lines[1].get_ydata()) == results["sweeps"][1]["lines"]["dense GEMM"]


def test_the_small_benchmarks_check_and_time_their_contenders(run):
    assert len(run("overhead")["contenders"]) == 3
    assert len(run("embeddings", "--cases", "small table", "--batches=4")["models"]) == 1
    assert len(run("ids", "--size=50", "--labels=20")["lookups"]) == 11


def test_one_command_fills_every_table_of_the_manual(script, monkeypatch, tmp_path):
    everything, page = script("everything"), (ROOT / "docs/performance.md").read_text("utf-8")
    assert set(re.findall("<!-- (.*) -->", page)) == {*everything.RUNS, "setting", "end"}
    (tmp_path / "performance.md").write_text(page, "utf-8")
    runs = {"density": "speed density --rows=4 --features=2000 --width=2 --seconds=0.001"}
    monkeypatch.setattr(everything, "RUNS", runs)
    monkeypatch.setattr(sys, "argv", ["", f"--docs={tmp_path}", f"--results={tmp_path}"])
    everything.main()
    (table,) = json.loads((tmp_path / "density.json").read_text())["tables"]
    assert "|".join(table[1]) in (tmp_path / "performance.md").read_text("utf-8")
    assert (tmp_path / "density.png").exists()


def test_scaling_grows_tenfold(run, script, monkeypatch):
    monkeypatch.setattr(script("harness.measure"), "peak_bytes", lambda *_: None)
    entries, features = run("growth", "--rows=1", "--features=500", "--width=2")["sweeps"]
    assert entries["points"] == pytest.approx([100, 1000, 10_000], rel=0.02)
    assert features["points"] == [500, 5000, 50_000]


def test_limits_count_whole_cache_lines(run, script):
    assert [row["workload"] for row in run("limits", "onehot", "--rows=8")["fractions"]] == [
        "onehot"
    ]
    x = sp.csr_array(([1.0] * 4, [0, 1, 1, 8], [0, 2, 4]), shape=(2, 9))
    load = script("harness.workloads").Workload("", [x], width=10)
    assert script("parts.limits").touched_bytes(load) == 3 * 64  # bytes 0 to 79, and 320 to 359


def test_soak_fails_on_growth(script, monkeypatch):
    monkeypatch.setattr(script("soak"), "megabytes_in_use", itertools.count().__next__)
    monkeypatch.setattr(sys, "argv", ["soak", "--steps=20"])
    with pytest.raises(SystemExit, match="memory grew by 9"):
        script("soak").main()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_answers_may_be_rounded_and_no_more(script, dtype):
    want = np.linspace(1, 2, 100).reshape(10, 10)
    script("harness.measure").require_close("it", torch.tensor(want).to(dtype), want)
    with pytest.raises(RuntimeError, match="is wrong"):
        script("harness.measure").require_close("it", torch.tensor(want * 1.03).to(dtype), want)


def test_a_spread_pairs_the_times_of_each_round(script):
    rounds = {"us": [1.0, 2.0, 4.0], "peer": [3.0, 2.0, 8.0], "slow": [9.0, 30.0]}
    race = script("harness.report").ranked({"rows": 1}, rounds, {}, "us")
    assert script("harness.report").ratio_cell(race) == "2.00 (1.00-3.00)"
    assert race["contenders"]["peer"]["seconds_by_round"] == rounds["peer"]
    assert race["contenders"]["slow"]["spread"] is None


@pytest.mark.parametrize("features", [20, 5000])  # one for each way to find distinct columns
@pytest.mark.parametrize("width", [3, 4])
@pytest.mark.parametrize(("optimizer", "rule"), [("Adam", "SparseAdam"), ("Adagrad", "Adagrad")])
def test_compacted_steps_match_torch(script, features, width, optimizer, rule):
    shape = script("harness.workloads").Shape(8, features, 5, width, skew=1.0)
    batches = script("harness.workloads").synthetic("", shape, 3).batches
    start = (torch.randn(features, width) / 100, torch.zeros(width), torch.randn(8, width))
    expected = script("harness.expected_update").ExpectedUpdate(batches, *start, 1e-3)
    for kind in script("peers.compacted").COMPACTED_STEPS.values():
        step = kind(*start, optimizer, 1e-3)
        for x in batches:
            product = torch.from_numpy(x @ step.weight.numpy()) + step.bias
            torch.testing.assert_close(step(x), product)
        expected.require(rule, step.weight, step.bias)


def test_a_peer_that_does_not_update_is_left_out(run, script, monkeypatch, capsys):
    monkeypatch.setattr(script("peers.compacted").WithBags, "_update", lambda *_: None)
    monkeypatch.setattr(script("peers.layers").FusedTable, "can_hold", lambda _: False)
    run("step", "onehot", "--rows=8", "--batches=3")
    left_out = re.findall(r"(.*) is left out: the update", capsys.readouterr().out)
    assert left_out == ["compacted, EmbeddingBag"] * 2


def test_text_contenders_learn_the_same_model(run, script, tmp_path):
    sp.save_npz(tmp_path / "x.npz", sp.random_array((200, 500), density=0.02, rng=0))
    np.save(tmp_path / "y.npy", np.arange(200) % 3)
    results = run("text", f"--data={tmp_path}", "--rounds=1")["contenders"]
    assert list(results) == ["SparseLinear", *script("parts.text").PEERS]
    assert all(result["gap_in_loss"] < 1e-4 for result in results.values())


def test_logistic_runs_without_vowpal_wabbit(run, script, monkeypatch, capsys):
    monkeypatch.setattr(script("peers.vowpal"), "is_installed", lambda: False)
    results = run("logistic", "--rows=3000", "--batch-size=256", "--rounds=1")["contenders"]
    assert "Vowpal Wabbit is left out" in capsys.readouterr().out
    assert all(result["log_loss"] < math.log(2) for result in results.values())
    assert (
        results["SGDClassifier"]["reached_in"].keys() == script("parts.logistic").OPTIMIZERS.keys()
    )
