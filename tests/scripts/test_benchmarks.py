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
    race = script("report").ranked(about, {"us": 2.0, "peer": 1.0, "nn.Linear": 8.0}, {}, "us")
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
