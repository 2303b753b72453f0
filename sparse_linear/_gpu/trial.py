"""The self-check's work: every kernel, on data that is the same each time."""

from typing import Any

import torch
from torch import Tensor

from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._core.arguments import (
    Clock,
    Factors,
    PaddedRows,
    QuantizedWeight,
    RowSparse,
    Rule,
    WeightAndMoments,
    drifts_of,
)
from sparse_linear._core.native import cpu_module
from sparse_linear._core.reference import REFERENCE, Kernels
from sparse_linear.optim._adagrad import AdagradRule, RowwiseAdagradRule
from sparse_linear.optim._adam import AdamRule
from sparse_linear.optim._ftrl import FtrlRule
from sparse_linear.optim._sgd import SgdRule
from sparse_linear.optim._updaters import Schedule

# CUB sorts the first in one block. The second takes its onesweep sort, in two passes.
_ENTRIES_AND_FEATURES = ((1200, 9), (20_000, 701))
_SPARE_ROOM = 50
_WIDTH = 4
_TABLE_ROWS = 6

# An example of each rule, with the fields of WeightAndMoments that it keeps.
RULES: dict[Any, tuple[str, ...]] = {
    SgdRule(0.1, 1, 0.1, 0.9, 1, True): ("first",),
    AdagradRule(0.1, 1, 0.1, 0.01): ("second",),
    RowwiseAdagradRule(0.1, 1, 0.2, 0.01): ("second",),
    AdamRule(0.1, 1, 0, 0.9, 0.8, 0.2, 0.9, 0.1, 0.01): ("first", "second"),
    FtrlRule(0.1, 1, 0.5, 0.1, 1): ("first", "second"),
}


def results(kernels: Kernels, device: torch.device) -> dict[str, list[Tensor]]:
    """By operation, on the CPU."""
    found: dict[str, list[Tensor]] = {}
    for entries, features in _ENTRIES_AND_FEATURES:
        of_products = _products(kernels, _batch(entries, features, device))
        found |= {f"{name} on {entries} entries": parts for name, parts in of_products.items()}
    for rule, moments in RULES.items():
        found[type(rule).__name__] = _steps(kernels, device, rule, moments)
    return {name: [part.cpu() for part in parts] for name, parts in found.items()}


def _integers(device: torch.device, *shape: int) -> Tensor:
    numbers = torch.arange(torch.Size(shape).numel(), device="cpu")
    return (numbers * numbers // 3 % 5 - 2).view(shape).to(device, torch.float32)


def _batch(entries: int, features: int, device: torch.device) -> SparseBatch:
    """It has an empty row, a long one, a hot column, an unused one and spare room."""
    numbers = torch.arange(entries + _SPARE_ROOM, device="cpu")
    offsets = numbers.new_tensor([0, 3, 3, *range(1000, entries + 1, 100)])
    indices = numbers % 2 * (numbers * 37 % (features - 2))
    shape = torch.Size((len(offsets) - 1, features))
    values = _integers(device, len(indices))
    return trusted_batch(offsets.to(device), indices.to(device), values, shape)


def _products(kernels: Kernels, x: SparseBatch) -> dict[str, list[Tensor]]:
    weight, upstream = (_integers(x.device, rows, _WIDTH) for rows in x.shape[::-1])
    rows = unpadded = kernels.sparse_weight_gradient(x, upstream, 2.0)
    if kernels is not REFERENCE:
        unpadded = PaddedRows(*kernels.touched_rows(x, upstream, 2.0)).without_padding(len(weight))
    scales = weight[:, 1:3].contiguous().view(torch.int8)
    quantized = QuantizedWeight(torch.cat([weight.to(torch.int8), scales], 1), _WIDTH)
    return {
        "quantized_forward": [kernels.quantized_forward(x, quantized, weight[1])],
        "forward": [kernels.forward(x, weight, weight[1], 2.0, 3.0)],
        "weight_gradient": [kernels.weight_gradient(x, upstream, 2.0)],
        "sparse_weight_gradient": [*rows],
        "touched_rows": [*unpadded],
        "values_gradient": [
            kernels.values_gradient(x, upstream, weight, 2.0, bias) for bias in (None, weight[:, 1])
        ],
    }


def _steps(
    kernels: Kernels, device: torch.device, rule: Rule, moments: tuple[str, ...]
) -> list[Tensor]:
    weight = _integers(device, _TABLE_ROWS, _WIDTH)
    shape = weight.shape[:1] if isinstance(rule, RowwiseAdagradRule) else weight.shape
    kept = {name: weight.new_ones(shape) for name in moments}
    tensors = WeightAndMoments(weight, **kept)
    gradient = RowSparse(torch.tensor([[1, 4]], device=device), _integers(device, 2, _WIDTH))
    schedule = Schedule(0.1, 0.5, 0.8, 0.2, 0.01, corrects_eps=True)
    lr, steps = weight.new_full((), 0.25), weight.new_full((), 2.0)

    x = _batch(1200, _TABLE_ROWS, device)
    upstream = _integers(device, len(x), _WIDTH) / 64
    kernels.update(tensors, Factors(x.offsets, x.indices, x.values, upstream), rule, False)
    kernels.update(tensors, gradient, rule, False)
    kernels.update(tensors, gradient, rule, True, Clock(lr, steps, schedule))
    if rule.can_be_deferred():
        history = cpu_module.History()
        history.record(rule, lambda: None)
        stamps = weight.new_zeros(_TABLE_ROWS, dtype=torch.int32)
        missed = stamps, drifts_of(history)[:1].to(device), 1
        kernels.catch_up(tensors, torch.tensor([2, 0, 2], device=device), *missed, False)
    return [weight, *kept.values(), steps]
