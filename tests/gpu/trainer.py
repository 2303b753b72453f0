"""A layer that trains on one batch after another, eagerly or from a graph."""

import torch
from support import batch_of

import sparse_linear as sl

FEATURES, ROWS, CAPACITY = 400, 6, 300
# Small and large, with a long row, an empty batch and a full one.
LENGTHS = [[3, 0, 9, 1, 4, 2], [0, 200, 0, 5, 0, 0], [0] * 6, [50] * 6, [1, 0, 0, 0, 0, 0]]


def batches(features=FEATURES):
    return [batch_of(lengths, features) for lengths in LENGTHS]


class Trainer:
    def __init__(
        self,
        gpu,
        name="AdamW",
        *,
        features=FEATURES,
        width=4,
        dtype=None,
        sparse_grad=False,
        clip=None,
        uses=1,
        **options,
    ):
        torch.manual_seed(1)
        self.gpu, self.clip, self.uses = gpu, clip, uses
        self.layer = sl.SparseLinear(features, width, dtype=dtype, sparse_grad=sparse_grad)
        self.layer.to(gpu.device)
        self.optimizer = getattr(sl.optim, name)(self.layer.parameters(), **{"lr": 0.05} | options)
        self.x = batch_of([7] * ROWS, features).to(gpu.device, dtype).with_capacity(CAPACITY)

    def backward(self):
        sum(self.layer(self.x).mul(use + 1).sin().sum() for use in range(self.uses)).backward()

    def finish(self):
        if self.clip is not None:
            self.clip(self.layer.parameters(), 0.5)
        self.optimizer.step()

    def step(self):
        self.optimizer.zero_grad()
        self.backward()
        self.finish()

    def warm_up(self):
        with self.gpu.side_stream():
            self.step()
        return self

    def captured(self):
        with self.gpu.capture() as graph:
            self.step()
        return graph

    def tensors(self):
        """The parameters and the optimizer's state, on the CPU."""
        state = self.optimizer.state_dict()["state"]
        kept = [value for entries in state.values() for _, value in sorted(entries.items())]
        return [tensor.detach().cpu() for tensor in (*self.layer.parameters(), *kept)]
