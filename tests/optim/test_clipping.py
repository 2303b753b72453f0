"""The clipping functions of `sl.optim`, which also take COO gradients."""

import pytest
import torch
from torch import nn
from twins import row_sparse

import sparse_linear as sl


@pytest.mark.parametrize(
    ("clip", "arguments"),
    [
        *(("clip_grad_norm_", (0.5, p)) for p in (2, 1, 0, float("inf"), -float("inf"))),
        ("clip_grad_norm_", (1e9,)),
        ("clip_grad_value_", (0.7,)),
    ],
    ids=str,
)
def test_clipping_equals_that_of_the_dense_gradients(device, clip, arguments):
    rows = torch.randn(4, 3, device=device)
    gradients = [rows, *(row_sparse(c, rows[: len(c)] * 1, 4) for c in ([3, 1, 3], [0, 2], []))]
    ours, theirs = ([torch.zeros_like(rows) for _ in range(5)] for _ in range(2))
    for mine, twin, gradient in zip(ours, theirs, gradients, strict=False):
        mine.grad, twin.grad = gradient, gradient.to_dense().clone()
    norms = (
        getattr(sl.optim, clip)(iter(ours), *arguments),
        getattr(nn.utils, clip)(theirs, *arguments),
    )
    torch.testing.assert_close(*norms)
    for mine, twin, gradient in zip(ours, theirs, gradients, strict=False):
        assert mine.grad.layout == gradient.layout
        torch.testing.assert_close(mine.grad.to_dense(), twin.grad)


def test_clipping_gradients_that_share_memory():
    tables = nn.ModuleList(nn.Embedding(4, 2, sparse=True) for _ in range(2))
    sum(table(torch.arange(4)) for table in tables).backward(torch.ones(4, 2))
    torch.testing.assert_close(
        sl.optim.clip_grad_norm_(tables.parameters(), 1.0), torch.tensor(4.0)
    )
    for table in tables:
        torch.testing.assert_close(table.weight.grad.to_dense(), torch.full((4, 2), 0.25))
