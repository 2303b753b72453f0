"""Real processes on the loopback interface, compared with training in one process."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import ROOT, run_python
from torch.testing import assert_close

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
CASES = [
    "every_optimizer",
    "copies_and_hooks",
    "an_output_layer",
    "deferred_while_one_rank_evaluates_and_saves",
    "deferred_while_one_rank_has_a_view_and_then_a_habit",
    "collectives_on_a_deferred_weight",
    "stock_wrapper",
    "sharding_with_a_checkpoint",
    "a_bad_batch",
    "a_rank_that_dies",
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """One pair of processes runs every case, as starting them is slow."""
    folder = tmp_path_factory.mktemp("ranks")

    def run(rank):
        return run_python("tests/rank_cases.py", rank, folder, *CASES, check=False, **LOOPBACK)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(ranks, case):
    for rank in ranks:
        assert f"passed {case}\n" in rank.stdout, "\n".join(r.stderr[-3000:] for r in ranks)


def test_a_restarted_run_ends_like_an_uninterrupted_one(tmp_path):
    def train(name, *options):
        launch = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1")
        local = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
        script = ("examples/data_parallel.py", tmp_path / name, "--steps=50", "--device=cpu")
        printed = run_python(*launch, *local, *script, *options, **LOOPBACK).stdout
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


def test_the_benchmark_checks_and_times_each_contender():
    printed = run_python("bench/ranks.py", "--features=2000", "--rows=8", "--device=cpu").stdout
    assert len(re.findall(r"(SparseLinear|gradient|sparse) +[12] ", printed)) == 6
