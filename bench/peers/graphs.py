"""Replaying a training step from a CUDA graph."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from peers.trainers import Trainer

WARM_UP_STEPS = 2


class Replayed:
    """Each call takes one step: eagerly at first, and then by copying the batch and replaying.

    The CPU has no graphs, so there the step itself runs on the copied batch.
    """

    def __init__(self, trainer: Trainer, upstream: Tensor) -> None:
        self.trainer, self.upstream = trainer, upstream
        self.stream = torch.cuda.Stream(upstream.device) if upstream.is_cuda else None
        self.static: Any = None
        self.replay: Callable[[], object] | None = None
        self.eager_steps = 0

    def __call__(self, converted: Any) -> None:
        if self.static is None:
            self.static = self.trainer.layer.static_copy(converted)
        self.trainer.layer.refill(self.static, converted)
        if self.replay is not None:
            self.replay()
            return
        step = partial(self.trainer.step, self.static, self.upstream)
        if self.stream is None:
            step()
        else:
            run_on(self.stream, step)
        self.eager_steps += 1
        if self.eager_steps == WARM_UP_STEPS:
            self.trainer.layer.zero_grad()
            self.replay = step if self.stream is None else captured(self.stream, step).replay


def run_on(stream: torch.cuda.Stream, step: Callable[[], object]) -> None:
    current = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        step()
    current.wait_stream(stream)


def captured(stream: torch.cuda.Stream, step: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Records the step without taking it."""
    graph = torch.cuda.CUDAGraph()
    gc.disable()  # freeing an earlier graph would spoil the capture
    try:
        with torch.cuda.graph(graph, stream=stream):
            step()
    finally:
        gc.enable()
    return graph
