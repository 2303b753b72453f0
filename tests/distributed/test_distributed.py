"""Real processes on the loopback interface, compared with training in one process."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import ROOT, run_python
from torch.testing import assert_close

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
LOCAL = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
RUNS = [("replicated", 2), ("joining", 2), ("sharded", 2), ("sharded", 3)]


def cases_of(script):
    """A case is a function with no arguments."""
    names = re.findall(r"^def (\w+)\(\):", (ROOT / f"tests/ranks/{script}.py").read_text(), re.M)
    return [name for name in names if name != "mesh"]


@pytest.fixture(scope="module")
def results_of(tmp_path_factory):
    """One set of processes runs all the cases of a script, as starting them is slow."""
    folder = tmp_path_factory.mktemp("ranks")

    @functools.cache
    def results(script, ranks):
        def run(rank):
            arguments = (rank, ranks, folder / script, *cases_of(script))
            return run_python(f"tests/ranks/{script}.py", *arguments, check=False, **LOOPBACK)

        (folder / script).mkdir(exist_ok=True)
        if ranks > 2:  # they load what two have saved
            results(script, 2)
        with ThreadPoolExecutor(ranks) as pool:
            return list(pool.map(run, range(ranks)))

    return results


@pytest.mark.parametrize(
    ("script_name", "ranks", "case"),
    [
        pytest.param(name, ranks, case, marks=[pytest.mark.extended] if ranks > 2 else [])
        for name, ranks in RUNS
        for case in cases_of(name)
    ],
)
def test_on_several_ranks(results_of, script_name, ranks, case):
    results = results_of(script_name, ranks)
    for rank in results:
        assert f"passed {case}\n" in rank.stdout, "\n".join(r.stderr[-3000:] for r in results)


@pytest.mark.extended
def test_a_restarted_run_ends_like_an_uninterrupted_one(tmp_path):
    def train(name, *options):
        launch = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1")
        script = ("examples/data_parallel.py", tmp_path / name, "--steps=50", "--device=cpu")
        printed = run_python(*launch, *LOCAL, *script, *options, **LOOPBACK).stdout
        return printed, torch.load(tmp_path / name / "checkpoint.pt")["model"]

    printed, restarted = train("restarted", "--kill-at=30")
    assert "resumes after step 20" in printed
    assert_close(restarted, train("whole")[1], rtol=0, atol=0)


def test_a_kill_during_a_save_leaves_the_earlier_checkpoint(tmp_path):
    code = f"""
import os, pathlib, data_parallel
class Fatal:
    def __reduce__(self):
        os.kill(os.getpid(), 9)
for step in (1, Fatal()):
    data_parallel.save({{"step": step}}, pathlib.Path({str(tmp_path)!r}, "checkpoint.pt"))
"""
    assert run_python("-c", code, cwd=ROOT / "examples", check=False).returncode == -9
    assert torch.load(tmp_path / "checkpoint.pt") == {"step": 1}


@pytest.mark.extended
def test_the_sharded_example_resumes_on_other_ranks_after_a_kill_during_a_save(tmp_path):
    def train(ranks, steps):
        launch = ("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *LOCAL)
        script = ("examples/sharded.py", tmp_path, f"--steps={steps}", "--device=cpu")
        return run_python(*launch, *script, **LOOPBACK).stdout

    train(2, 25)
    code = f"""
import os, pathlib, sharded, torch
class Fatal:
    def __reduce__(self):
        os.kill(os.getpid(), 9)
sharded.save({{"first": torch.ones(9), "last": Fatal()}}, pathlib.Path({str(tmp_path)!r}), 30)
"""
    assert run_python("-c", code, cwd=ROOT / "examples", check=False).returncode == -9
    assert len(list(tmp_path.iterdir())) == 2
    printed = train(1, 30)
    assert "resumes after step 25" in printed
    assert float(re.search(r"step 30: loss (\S+),", printed)[1]) < 0.1


@pytest.mark.extended
def test_federated_rows_give_fedavg_on_whole_weights(tmp_path, monkeypatch):
    printed = run_python("examples/federated/run.py", tmp_path / "model.pt", "--rounds=2").stdout
    uploads = re.findall(r"uploaded (\d+) of 20,000 rows", printed)
    assert len(uploads) == 4
    assert max(map(int, uploads)) <= 200

    monkeypatch.syspath_prepend(ROOT / "examples/federated")
    from federated_app import task

    state = task.initial_state()
    for _ in range(2):
        (a, m, _), (b, n, _) = (task.train(state, client) for client in range(2))
        state = {key: a[key] * (m / (m + n)) + b[key] * (n / (m + n)) for key in state}
    assert_close(dict(torch.load(tmp_path / "model.pt")), state)


@pytest.mark.extended
def test_the_benchmark_checks_and_times_each_contender():
    printed = run_python(
        "bench/distributed.py", "ranks", "--features=2000", "--rows=8", "--device=cpu"
    ).stdout
    assert len(re.findall(r"(SparseLinear|gradient|sparse) +[12] ", printed)) == 6


@pytest.mark.extended
def test_the_benchmark_of_sharding_checks_and_times_each_contender():
    printed = run_python(
        "bench/distributed.py", "sharded", "--features=2000", "--rows=8", "--steps=4"
    ).stdout
    assert len(re.findall(r"(replicated|dim=[01]) +\d", printed)) == 3
