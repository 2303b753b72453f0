"""Given gradients, and a twin that trains on them densely with torch.optim in float64."""

import torch

import sparse_linear as sl
from sparse_linear._core.slots import memory_of


def row_sparse(columns, rows, count):
    size = (count, *rows.shape[1:])
    indices = torch.as_tensor(columns, dtype=torch.int64, device=rows.device)[None]
    return torch.sparse_coo_tensor(indices, rows, size, check_invariants=False)


def random_gradient(weight, fraction=0.3):
    columns = (torch.rand(len(weight)) < fraction).nonzero()[:, 0]
    rows = torch.randn(len(columns), *weight.shape[1:]).to(weight)
    return row_sparse(columns, rows, len(weight))


class Twins:
    def __init__(self, name, shape=(23, 5), device="cpu", dtype=None, updates="dense", **options):
        self.layer = sl.SparseLinear(*shape, False, device, dtype, sparse_grad=True)
        self.weight = self.layer.weight
        self.oracle = self.weight.detach().to("cpu", torch.float64, copy=True).requires_grad_()
        self.ours = getattr(sl.optim, name)([self.weight], updates=updates, **options)
        self.theirs = getattr(torch.optim, name)([self.oracle], **options)

    def step(self, gradient):
        self.weight.grad, self.oracle.grad = gradient, gradient.to_dense().cpu().double()
        self.ours.step()
        self.theirs.step()

    def train(self, steps, fraction=0.3):
        for _ in range(steps):
            self.step(random_gradient(self.weight, fraction))
        return self

    def assert_same(self, weight=None):
        got = (self.weight if weight is None else weight).detach().cpu().double()
        torch.testing.assert_close(got, self.oracle.detach(), rtol=1e-5, atol=2e-5)

    @property
    def pending(self):
        return self.ours.pending_steps(self.weight)


def behind(device="cpu", shape=(23, 5), dtype=None):
    """Twins whose raw weights differ by the drift that is still to come."""
    twins = Twins("AdamW", shape, device, dtype, "deferred", lr=0.05, weight_decay=0.5).train(4)
    assert twins.pending > 0
    assert (raw(twins.weight).cpu() - twins.oracle).abs().max() > 0.01
    return twins


def raw(tensor):
    """A copy of what is in memory, however far behind."""
    return memory_of(tensor).detach().clone()
