"""SampledLinear in a CUDA graph."""

import pytest
import torch
from support import batch_of
from torch.testing import assert_close
from trainer import CAPACITY, FEATURES, ROWS, batches

import sparse_linear as sl


@pytest.mark.parametrize("sparse_grad", [False, True])
def test_replayed_steps_equal_eager_ones(gpu, sparse_grad):
    h, results = torch.randn(ROWS, 4).to(gpu.device), []
    for is_replayed in (True, False):
        torch.manual_seed(0)
        head = sl.SampledLinear(4, FEATURES, sparse_grad=sparse_grad).to(gpu.device)
        optimizer = sl.optim.AdamW(head.parameters(), 0.05, capturable=True)
        at = batch_of([7] * ROWS, FEATURES).to(gpu.device).with_capacity(CAPACITY)

        def step(head=head, optimizer=optimizer, at=at):
            optimizer.zero_grad()
            (head(h, at).values.sin() * at.values).sum().backward()
            optimizer.step()

        with gpu.side_stream():
            step()
        if is_replayed:
            with gpu.capture() as graph:
                step()
        for x in batches():
            at.copy_(x)
            graph.replay() if is_replayed else step()
        results.append(head.state_dict())
    assert_close(*results)


def test_spare_room_is_no_target(gpu):
    head, h = sl.SampledLinear(4, 50).to(gpu.device), torch.randn(2, 4).to(gpu.device)
    x = batch_of([3, 4], 50).with_values(torch.ones(7)).to(gpu.device)
    for call in (
        lambda x: head.cross_entropy(h, x),
        lambda x: head.binary_cross_entropy(h, x, negatives=50),
        lambda x: head.topk(h, 43, exclude=x),
    ):
        assert_close(call(x.with_capacity(20)), call(x))


def test_a_loss_refuses_a_capture_which_would_repeat_its_draw(gpu):
    head, h = sl.SampledLinear(4, 50).to(gpu.device), torch.randn(2, 4).to(gpu.device)
    with gpu.capture(), pytest.raises(RuntimeError, match="cannot be captured"):
        head.cross_entropy(h, [0, 1], negatives=5)
