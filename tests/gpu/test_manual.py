"""The manual's recipe for a graph trains as torch.optim does on the dense matrix."""

import contextlib
import types

import pytest
import torch
from support import ROOT, python_of

import sparse_linear as sl


def emulate_torch_cuda(runtime, monkeypatch):
    @contextlib.contextmanager
    def capture(graph, capture_error_mode):
        with runtime.capture() as recorded:
            graph.replay = recorded.replay
            yield

    monkeypatch.setattr(torch.cuda, "Stream", lambda: runtime.stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: runtime.stream)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: runtime.side_stream())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", types.SimpleNamespace)
    monkeypatch.setattr(torch.cuda, "graph", capture)


def test_the_recipe(gpu, monkeypatch):
    if gpu.device.type != "cuda":
        emulate_torch_cuda(gpu, monkeypatch)
    setup, training = python_of(ROOT / "docs/scaling.md", for_a_gpu=True).split(
        "x, labels = next(batches)"
    )
    page = {}
    exec(setup.replace('"cuda"', f'"{gpu.device}"'), page)
    linear = page["model"].to_linear().cpu()
    page["x"], page["labels"] = next(page["batches"])
    exec(training.replace('"cuda"', f'"{gpu.device}"'), page)

    optimizer = torch.optim.AdamW(linear.parameters(), lr=0.01)
    for step, (x, labels) in enumerate(sl.data.SparseLoader(page["dataset"], batch_size=64)):
        optimizer.param_groups[0]["lr"] = 0.01 * 0.9 ** max(step - 1, 0)
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(linear(x.to_dense()), labels)).backward()
        torch.nn.utils.clip_grad_norm_(linear.parameters(), 1.0)
        optimizer.step()
    assert page["loss"].item() == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(page["model"].weight.cpu(), linear.weight.T)
