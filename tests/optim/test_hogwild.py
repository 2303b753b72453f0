"""Workers that share a model, and Adagrad's accumulators."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import run_python
from torch import nn

import sparse_linear as sl
from sparse_linear._core import strategies
from sparse_linear._core.native import cpu_module

SCRIPT = """
import copy, torch, sparse_linear as sl

def train(layer, optimizer, ids):
    optimizer.zero_grad()
    layer(sl.one_hot(ids, 6)).sin().sum().backward()
    optimizer.step()

for rowwise in (False, True):
    shared = sl.SparseLinear(6, 3, sparse_grad=True)
    alone = copy.deepcopy(shared)
    options = dict(lr=0.5, initial_accumulator_value=0.1, rowwise=rowwise)
    ours, theirs = (sl.optim.Adagrad(m.parameters(), **options) for m in (shared, alone))
    shared.share_memory()
    ours.share_memory()
    for ids in ([0, 4], [4, 5]):
        fork = torch.multiprocessing.get_context("fork")
        worker = fork.Process(target=train, args=(shared, ours, ids))
        worker.start()
        worker.join()
    for ids in ([0, 4], [4, 5]):
        train(alone, theirs, ids)
    for mine, other in zip(shared.parameters(), alone.parameters()):
        torch.testing.assert_close(mine, other)
        torch.testing.assert_close(ours.state[mine]["sum"], theirs.state[other]["sum"])
print("equal")
"""


@pytest.mark.slow
def test_workers_in_turn_equal_one_process():
    assert run_python("-c", SCRIPT).stdout == "equal\n"


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_workers_with_other_features_lose_none_of_each_other_s_steps(width):
    strategies.pin(cpu_module, "rows,serial")
    shared, steps = torch.zeros(100_000, width), 100

    def work(first):
        weight = nn.Parameter(shared.data)
        x = sl.multi_hot(torch.arange(first, len(shared), 2)[None], len(shared))
        optimizer = sl.optim.SGD([weight], lr=1)
        sl.addmm(None, x, weight).sum().backward()
        for _ in range(steps):
            optimizer.step()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (0, 1)))
    assert shared.unique().tolist() == [-steps]
