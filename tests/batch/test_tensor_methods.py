"""What a first layer asks of a batch gives what it would of the dense tensor."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import sparse_linear as sl

ROWS, COLUMNS = torch.tensor([[2.0], [3], [-4]]), torch.arange(1.0, 6)
USES = {
    "sizes": lambda x: torch.tensor([*x.size(), x.size(-1), x.dim()]),
    "casts": lambda x: x.to(torch.float64).float().cpu(),
    "log1p": lambda x: x.log1p(),
    "torch.log1p": torch.log1p,
    "numbers": lambda x: np.float64(2) * x * 3 / 7 if type(x) is sl.SparseBatch else 6 * x / 7,
    "rows": lambda x: ROWS * x / ROWS.square(),
    "columns": lambda x: x * COLUMNS / torch.tensor(2),
    "linear": lambda x: F.linear(x, ROWS * COLUMNS, ROWS[:, 0]),
    "dropout": lambda x: F.dropout(x, 0.5, training=False),
}


@pytest.mark.parametrize("use", USES)
def test_a_use_and_its_gradient(use):
    results = []
    for form in (sl.as_batch, sl.SparseBatch.to_dense):
        values = torch.tensor([1.0, 2, 3, 4], requires_grad=True)
        out = USES[use](form(sl.SparseBatch([0, 3, 3, 4], [4, 1, 4, 0], values, (3, 5)))).to_dense()
        results.append([out, out.requires_grad and torch.autograd.grad(out.sin().sum(), values)])
    assert_close(*results)


def test_an_empty_row_stays_empty_and_detach_drops_the_graph():
    x = sl.multi_hot([[1, 2], []], 3, values=[[1.0, 3.0], []])
    assert (x / x.sum(1, keepdim=True).numpy()).to_dense().tolist() == [[0, 0.25, 0.75], [0, 0, 0]]
    assert not (x * torch.ones(3, requires_grad=True)).detach().values.requires_grad
    with pytest.raises(ValueError, match=r"factors\[\.\.\., None\]"):
        x / x.sum(1)
