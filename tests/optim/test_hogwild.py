"""Processes that share a model and Adagrad's accumulators."""

import pytest
from support import run_python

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
