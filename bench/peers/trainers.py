"""Each layer with the optimizers that train it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from harness.expected_update import FBGEMM_ADAM
from harness.measure import Task
from harness.trials import EPS, Entrant
from harness.workloads import Workload
from torch import Tensor
from torch.optim import Optimizer

from peers.layers import CONTENDERS, OURS, Contender, EmbeddingBag, FusedTable, can_run

MODES = {
    "lazy Adam": ("Adam", "lazy"),
    "Adagrad": ("Adagrad", "dense"),
    "AdamW": ("AdamW", "deferred"),
}
SPARSE_BAG = "EmbeddingBag, sparse"


@dataclass
class Trainer:
    layer: Contender
    optimizers: list[Optimizer]
    rule: str

    def step(self, converted: Any, upstream: Tensor) -> None:
        self.layer.zero_grad()
        self.layer(converted).backward(upstream)
        for optimizer in self.optimizers:
            optimizer.step()

    def entrant(self, task: Task) -> Entrant:
        return Entrant(task, self.layer.trained_weight(), self.layer.bias, self.rule)


MakeTrainer = Callable[[Tensor, Tensor], Trainer]  # from a weight and a bias


def rule_of(mode: str) -> str:
    return "SparseAdam" if mode == "lazy Adam" else mode


@functools.cache
def has_fused_adagrad(device: torch.device) -> bool:
    """On a GPU, that depends on the version of PyTorch."""
    parameter = torch.ones(1, device=device)
    parameter.grad = torch.ones_like(parameter)
    try:
        torch.optim.Adagrad([parameter], fused=True).step()
    except RuntimeError:
        return False
    return True


def stock_trainers(
    mode: str, load: Workload, device: torch.device, *, capturable: bool = False
) -> dict[str, MakeTrainer]:
    """The peers that can train this workload on this device."""
    name = MODES[mode][0]

    def dense_optimizer(*parameters: Tensor) -> Optimizer:
        if name == "Adagrad":  # it has no `capturable`, and needs none at a constant rate
            return torch.optim.Adagrad(parameters, eps=EPS, fused=has_fused_adagrad(device) or None)
        return getattr(torch.optim, name)(parameters, eps=EPS, fused=True, capturable=capturable)

    def dense(kind: type[Contender], weight: Tensor, bias: Tensor) -> Trainer:
        layer = kind(weight, bias)
        return Trainer(layer, [dense_optimizer(layer.weight, layer.bias)], name)

    def sparse_bag(weight: Tensor, bias: Tensor) -> Trainer:
        layer = EmbeddingBag(weight, bias)
        layer.sparse_grad = True
        sparse = getattr(torch.optim, rule_of(mode))([layer.weight], eps=EPS)
        return Trainer(layer, [sparse, dense_optimizer(layer.bias)], rule_of(mode))

    def fused_table(weight: Tensor, bias: Tensor) -> Trainer:
        layer = FusedTable(weight, bias, name, EPS)
        rule = FBGEMM_ADAM if name == "Adam" else name
        return Trainer(layer, [dense_optimizer(layer.bias)], rule)

    makers: dict[str, MakeTrainer] = {} if name == "AdamW" else {SPARSE_BAG: sparse_bag}
    fused_rules = ("Adagrad", "Adam") if device.type == "cuda" else ("Adagrad",)
    if name in fused_rules and FusedTable.can_hold(load.width):
        makers["FBGEMM's fused table"] = fused_table
    for peer, kind in CONTENDERS.items():
        if peer != OURS and can_run(kind, load.rows, load.features, device):
            makers[peer] = partial(dense, kind)
    return makers
