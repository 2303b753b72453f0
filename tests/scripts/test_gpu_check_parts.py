"""How bench/gpu_check.sh meets deadlines and faults, and what it concludes."""

import argparse
import json
import subprocess
import sys
import threading
import time

import pytest


@pytest.fixture
def jobs(script, monkeypatch):
    monkeypatch.setattr(script("gpu.jobs"), "stopping", threading.Event())
    return script("gpu.jobs")


def python(code):
    return [sys.executable, "-u", "-c", code]


def run(jobs, log, commands_by_name, meanwhile=lambda: None):
    outcomes = []
    work = [jobs.Job(name, commands) for name, commands in commands_by_name.items()]
    jobs.run_together(work, log, time.monotonic() + 600, outcomes.append, meanwhile)
    return {outcome.name: outcome for outcome in outcomes}


def test_a_failing_job_stops_only_itself(jobs, tmp_path):
    commands = {
        "fails": [python("exit(3)"), python("print('after')")],
        "crashes": [python("import os; os.kill(os.getpid(), 9)")],
        "is missing": [[str(tmp_path / "nothing")]],
        "passes": [python("print('first')"), python("print('second')")],
    }
    outcomes = run(jobs, tmp_path / "log", commands)
    assert [outcomes[name].verdict.value for name in commands] == ["FAILED"] * 3 + ["passed"]
    assert (outcomes["fails"].lines, outcomes["passes"].lines) == ([], ["first", "second"])
    assert "signal 9" in outcomes["crashes"].lines[0]
    assert "[passes] second\n" in (tmp_path / "log").read_text()


def test_stopped_jobs_keep_their_output_and_their_faults(jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "GRACE", 1.5)
    earlier_lines = {
        "passed so far": ("tests/a.py::test_error[ERROR] PASSED [  1%]", "out of time"),
        "failed test": ("tests/a.py::test_b[cuda] FAILED   [ 12%]", "FAILED"),
        "stray read": ("tests/a.py::test_b ========= Invalid __global__ read", "FAILED"),
        "compiler": ("forward.cu(12): error: no such name", "FAILED"),
    }
    hang = "import signal, time; signal.signal(2, signal.SIG_IGN); print({!r}); print('#' * 9); "
    commands = {
        name: [python(hang.format(line) + "time.sleep(600)")]
        for name, (line, _) in earlier_lines.items()
    }

    def stop_once_all_hang():
        if (tmp_path / "log").read_text().count("#########") == len(commands):
            jobs.stopping.set()

    outcomes = run(jobs, tmp_path / "log", commands, stop_once_all_hang)
    assert {n: (each.lines[0], each.verdict.value) for n, each in outcomes.items()} == earlier_lines


def test_time_that_is_left_goes_to_later_stages(jobs, monkeypatch):
    clock = iter([0, 10, 90])
    monkeypatch.setattr(jobs, "time", argparse.Namespace(monotonic=lambda: next(clock)))
    assert dict(jobs.shares({"a": 2, "b": 1, "c": 1}, 100)) == {"a": 50, "b": 55, "c": 100}


BENCHMARK = """
import json, sys
*names, _, file = sys.argv[2:]
races = []
for name in names:
    if name.startswith("bad"):
        sys.exit("a fault")
    ours = {"SparseLinear": {"seconds": 1}}
    races.append(dict(workload=name, mode="forward", ratio=2, fastest_peer="it", contenders=ours))
    with open(file.removeprefix("--json="), "w") as results:
        json.dump({"races": races}, results)
"""


@pytest.mark.parametrize(
    ("workloads", "timed"),
    [("a bad b c bad2", "a b c"), ("bad a", "a"), ("a bad bad2 b", "a"), ("a b", "a b")],
)
def test_timings_resume_after_a_fault_but_not_two(
    jobs, script, monkeypatch, tmp_path, workloads, timed
):
    (tmp_path / "bench").mkdir()
    (tmp_path / "bench/speed.py").write_text(BENCHMARK)
    monkeypatch.setattr(jobs, "ROOT", tmp_path)
    results = script("gpu.results").Results(tmp_path / "results", [])
    timings = script("gpu.timings").Timings(argparse.Namespace(device="cpu"), results, tmp_path)
    timings.race("faulty", workloads.split(), [], time.monotonic() + 600)
    races = json.loads((tmp_path / "results/timings.json").read_text())["races"]
    assert [race["workload"] for race in races] == timed.split()
    assert results.has_passed() == (timed == workloads)


@pytest.mark.parametrize(
    ("ratios", "card", "conclusion"),
    [
        ([1, 4], "NVIDIA H100 80GB HBM3", "2.00, target 1.5, met"),
        ([0.5, 4], "NVIDIA H100 80GB HBM3", "1.41, target 1.5, MISSED"),
        ([4], "NVIDIA H100 80GB HBM3", "4.00, target 1.5, not judged on 1 of 2 races"),
        ([1, 4], "NVIDIA L4", "2.00, target 1.5, not judged on NVIDIA L4"),
    ],
)
def test_a_target_needs_every_race_and_the_right_card(script, ratios, card, conclusion):
    races = [{"mode": "forward", "ratio": ratio} for ratio in ratios]
    races.append({"mode": "AdamW", "ratio": 100})
    assert script("gpu.results").target_lines(races, ["a", "b"], card)[1:] == [
        f"  forward: {conclusion}",
        "  forward and backward: not measured, target 2.5",
        "  a replayed step: not measured, target 5",
    ]


@pytest.mark.parametrize(("stage", "has_passed"), [("sanitizer", True), ("tests", False)])
def test_only_the_sanitizer_may_run_out_of_time(jobs, script, tmp_path, stage, has_passed):
    results = script("gpu.results").Results(tmp_path, [])
    results.record(stage, jobs.Outcome("it", jobs.Verdict.OUT_OF_TIME))
    assert results.has_passed() == has_passed


DRIVER = """
extern "C" {
int cuInit(unsigned) { return STATUS; }
int cuDeviceGet(int* device, int ordinal) { return *device = 7 + ordinal, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return *value = attribute == 75 ? 12 : attribute == 76 ? 1 : -1, device != 7;
}
}
"""


def test_the_architecture_is_the_drivers(script, tmp_path):
    def architecture(status):
        library = str(tmp_path / f"driver{status}.so")
        command = ["c++", "-shared", "-fPIC", f"-DSTATUS={status}", "-xc++", "-", "-o", library]
        subprocess.run(command, input=DRIVER, text=True, check=True)
        return script("gpu.build").visible_architecture(library)

    assert architecture(0) == "12.1"
    with pytest.raises(OSError, match="error 100"):
        architecture(100)
