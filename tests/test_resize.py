"""A layer that grows goes on as one that had the new rows all along."""

import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparse_linear as sl

pytestmark = pytest.mark.usefixtures("defer_small_weights")

LAYERS = {
    "linear": (
        lambda n: sl.SparseLinear(n, 4),
        lambda m, i: m(sl.one_hot(i, m.in_features).to(i.device)),
    ),
    "COO": (
        lambda n: sl.SparseLinear(n, 4, sparse_grad=True),
        lambda m, i: m(sl.one_hot(i, m.in_features).to(i.device)),
    ),
    "table": (lambda n: sl.Embedding(n, 4), lambda m, i: m(i)),
    "bags": (lambda n: sl.EmbeddingBag(n, 4), lambda m, i: m(i[None])),
    "head": (
        lambda n: sl.SampledLinear(4, n),
        lambda m, i: (
            m(torch.ones(len(i), 4, device=i.device), sl.one_hot(i, m.out_features)).values
        ),
    ),
}
OPTIMIZERS = {
    "deferred": functools.partial(sl.optim.AdamW, lr=0.1, weight_decay=0, updates="deferred"),
    "row-wise": functools.partial(sl.optim.Adagrad, rowwise=True, initial_accumulator_value=3),
    "fused": functools.partial(torch.optim.Adam, lr=0.1, fused=True),
}


@pytest.mark.parametrize("is_told", [False, True])
@pytest.mark.parametrize(
    ("layer", "rule"), [(a, b) for a in LAYERS for b in OPTIMIZERS if (a, b) != ("COO", "fused")]
)
def test_it_trains_as_a_layer_that_was_large_from_the_start(device, layer, rule, is_told):
    make, call = LAYERS[layer]
    small, large = (make(count).to(device) for count in (30, 50))
    with torch.no_grad():
        for ours, theirs in zip(small.parameters(), large.parameters(), strict=True):
            theirs[: len(ours)] = ours
    optimizers = [OPTIMIZERS[rule](each.parameters()) for each in (small, large)]
    for step, ids in enumerate(
        torch.tensor([[1, 2], [3, 29], [4, 1], [49, 3], [30, 5]], device=device)
    ):
        losses = [call(each, ids).sin().sum() for each in (small, large)]
        torch.autograd.backward(losses)
        if step == 2:  # with a gradient, rows behind, and a loss that is kept
            small.weight.grad.norm() if layer == "table" else None
            sl.resize(small, 50, optimizer=optimizers[0] if is_told else None)
            for ours, theirs in zip(small.parameters(), large.parameters(), strict=True):
                theirs.data[30:] = ours.data[30:]
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert repr(small) == repr(large)
    assert_close(small.state_dict(), large.state_dict(), rtol=0, atol=1e-4)


def test_new_rows_start_as_the_layer_s_do():
    assert 0.95 < sl.resize(sl.Embedding(1, 9, 0), 999).weight[1:].std() < 1.05
    assert 0.0099 < sl.resize(sl.SparseLinear(1, 9), 10_000).weight[1:].abs().max() <= 0.01


def test_ties_and_the_marker_of_a_square_layer():
    layer, head = sl.SparseLinear(3, 4), sl.SampledLinear(4, 3)
    head.weight = layer.weight
    for count in (4, 5):
        sl.resize(layer, count), sl.resize(head, count)
        sl.SparseLinear(count, 4).load_state_dict(layer.state_dict())
        assert head.weight is layer.weight
        assert head(torch.ones(4)).shape == (count,)


def test_what_cannot_grow_is_refused_and_unchanged():
    table = sl.Embedding(5, 2)
    with pytest.raises(ValueError, match="cannot shrink"):
        sl.resize(table, 4)
    with pytest.raises(TypeError, match=r"sl\.convert"):
        sl.resize(nn.Embedding(5, 2), 6)
    view = table.weight.T
    with pytest.raises(RuntimeError, match="still holds"):
        sl.resize(table, 6)
    assert (table.num_embeddings, len(table.weight), view.shape) == (5, 5, (2, 5))


def test_a_backward_pass_from_before_is_refused():
    table = sl.Embedding(5, 2)
    loss = table(torch.tensor([1])).sum()
    sl.resize(table, 9)
    with pytest.raises(RuntimeError, match=r"before sl\.resize"):
        loss.backward()
    assert table.weight.grad is None
