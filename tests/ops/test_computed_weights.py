"""With sparse_grad=True, a weight that is computed from parameters passes its gradient on."""

import pytest
import torch
from support import batch_of, densified
from torch import nn

import sparse_linear as sl

MASK = torch.arange(36.0).view(6, 6) % 3 + 1
COMPUTED = {
    "scaled": lambda w, a, b: -w * 2 / 3,
    "masked": lambda w, a, b: w.clone() * MASK + MASK,
    "squared": lambda w, a, b: 1 - w.exp() ** 2 - w.abs(),
    "lora": lambda w, a, b: w + a @ b,
    "transposed": lambda w, a, b: w.T,
    "cast": lambda w, a, b: w.double(),
    "divided": lambda w, a, b: w / MASK,
    "broadcast": lambda w, a, b: w * a + b,
    "joined": lambda w, a, b: torch.cat([w.tanh(), a], 1),
}


@pytest.mark.parametrize("name", COMPUTED)
def test_gradients_reach_the_parameters(name):
    compute, x = COMPUTED[name], batch_of([2, 0, 1], 6)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((6, 6), (6, 1), (1, 6))]
    sl.addmm(None, x, compute(*leaves), sparse_grad=True).sum().backward()
    dense = (densified(x) @ compute(*leaves).double()).sum()
    for leaf, want in zip(
        leaves, torch.autograd.grad(dense, leaves, allow_unused=True), strict=True
    ):
        torch.testing.assert_close(leaf.grad if want is None else leaf.grad.to_dense(), want)
    assert not leaves[0].grad.is_sparse


# Dynamo looks at .grad of what crosses a graph break, and hides only the printing of the warning.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("compiled", [False, True])
def test_weight_norm_trains_as_on_a_linear(compiled):
    linear, x = nn.Linear(6, 3), batch_of([2, 0, 1], 6)
    layer = sl.SparseLinear.from_linear(linear, sparse_grad=True)
    for module, dim, given in ((layer, 1, x), (linear, 0, x.to_dense())):
        nn.utils.parametrizations.weight_norm(module, dim=dim)
        run = torch.compile(module, backend="aot_eager") if compiled else module
        run(given).sin().sum().backward()
        sl.optim.AdamW(module.parameters(), lr=0.1).step()
    torch.testing.assert_close(layer.weight, linear.weight.T)
