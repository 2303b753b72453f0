"""Calls the native module with corrupt arguments. Under the sanitizers, a stray access aborts.

Usage: python tests/fuzz.py SECONDS
"""

import collections
import faulthandler
import itertools
import random
import sys
import threading
import time
from types import SimpleNamespace

import torch
from support import DTYPES, batch_of, integers

from sparse_linear._core.arguments import WeightAndMoments
from sparse_linear._core.native import cpu_module
from sparse_linear._ops.gradient import FactoredGradient
from sparse_linear.optim import Adagrad, AdamW
from sparse_linear.optim._adagrad import AdagradRule, RowwiseAdagradRule
from sparse_linear.optim._adam import AdamRule
from sparse_linear.optim._ftrl import FtrlRule
from sparse_linear.optim._sgd import SgdRule

REFUSALS = (
    AttributeError,
    ValueError,
    TypeError,
    IndexError,
    BufferError,
    RuntimeError,
)  # the last two are DLPack's
LOCK = threading.RLock()
EXTREMES = [-(2**63), -(2**32), -(2**31), -1, 0, 1, 2**31 - 1, 2**31, 2**32, 2**63 - 1]
OTHER_TYPES = [*DTYPES, torch.int32, torch.int64, torch.int16, torch.bool, torch.complex64]


class Case:
    """Sound arguments, of many sizes."""

    def __init__(self, rng):
        self.rng = rng
        self.width = rng.choice([0, 1, 1, 3, 8, 10, 16, 33, 128, 150, 1030])
        self.features = rng.choice([1, 7, 300, 5000, 3_000_000 // max(self.width, 4)])
        self.rows = rng.choice([0, 1, 5, 60, 700])
        longest = min(rng.choice([1, 8, 60, 3000]), 60_000 // max(self.rows, 1))
        self.dtype = rng.choice(DTYPES)
        lengths = [rng.randint(0, longest) for _ in range(self.rows)]
        index_type = rng.choice([torch.int32, torch.int64])
        self.x = batch_of(lengths, self.features, index_type=index_type, dtype=self.dtype)
        if rng.random() < 0.3:
            self.x.indices = self.x.indices.sort().values
        self.structure = [self.x.offsets, self.x.indices]
        self.batch = [*self.structure, self.x.values]

    def matrix(self, rows, dtype=None):
        return torch.zeros(rows, self.width, dtype=dtype or self.dtype)

    def tensors(self):
        wide = torch.promote_types(self.dtype, torch.float32)
        moments = [self.rng.choice([None, self.matrix(self.features, wide)]) for _ in range(2)]
        return WeightAndMoments(self.matrix(self.features), *moments)

    def allocator(self, make):
        """It lies now and then."""
        return lambda count: (
            corrupt(make(count), self.rng) if self.rng.random() < 0.2 else make(count)
        )


def validate(c):
    return [*c.structure, c.features]


def validate_all(c):
    return [*c.batch, c.rows, c.features]


def checked_copies(c):
    arrays = [part.numpy() if c.rng.random() < 0.3 else part for part in c.structure]
    return [*arrays, c.x.values, c.rows, c.features]


def batch_of_any_parts(c):
    parts = (*c.batch, c.x.shape)
    parts = parts if c.rng.random() < 0.5 else corrupt(parts[:3], c.rng) + parts[3:]
    names = ("offsets", "indices", "values", "shape")
    return SimpleNamespace(**dict(zip(names, parts, strict=False)))


def product(c):
    return [batch_of_any_parts(c), c.matrix(c.features), None, 1.0, 1.0]


def transposed_product(c):
    return [batch_of_any_parts(c), c.matrix(c.rows), 1.0]


def copy_as_matrix(c):
    return [c.matrix(c.rows)]


def copy_and_sum(c):
    return [c.matrix(c.rows), 1.0]


def copy_as_vector(c):
    return [c.rng.choice([c.x.indices, c.matrix(c.rows)])]


def device_if_fit(c):
    return [c.x, c.matrix(c.features), c.rng.choice([None, c.matrix(1)[0]]), 1.0, 1.0]


def forward(c):
    bias = c.rng.choice([None, c.matrix(1), c.matrix(c.rows)])
    return [*c.batch, c.matrix(c.features), bias, c.matrix(c.rows), 1.0, 1.0]


def quantized_forward(c):
    bias, out = c.rng.choice([None, c.matrix(1).float()]), c.matrix(c.rows).float()
    packed = integers(c.features, -(-out.shape[1] // 4) * 4 + 8, dtype=torch.int8)
    return [*c.structure, c.x.values.float(), packed, bias, out]


def weight_gradient(c):
    alpha = c.rng.choice([1.0, 2.0])
    return [*c.batch, c.features, c.matrix(c.rows), c.matrix(c.features), alpha]


def sparse_weight_gradient(c):
    allocate = c.allocator(lambda count: (torch.empty(count, dtype=torch.int64), c.matrix(count)))
    return [*c.batch, c.features, c.matrix(c.rows), allocate, 1.0]


def values_gradient(c):
    weight = c.matrix(c.features)
    bias = c.rng.choice([None, weight.new_zeros(c.features)])
    return [*c.structure, c.matrix(c.rows), weight, bias, c.x.values, 1.0]


def bias_gradient(c):
    return [c.matrix(c.rows), 1.0]


def dropout_factors(c):
    p = c.rng.choice([0.0, 0.3, 1 - 2**-53, 1.0, -1.0])
    return [c.matrix(c.features).flatten(), p, c.rng.getrandbits(63)]


def unit_rows(c):
    return [*c.batch, c.x.values.clone(), c.rng.choice([1.0, 2.0, 0.3])]


def equal_shares(c):
    return [*c.structure, c.x.values]


def gather_rows(c):
    rows = torch.randint(max(c.rows, 1), (c.rng.randint(0, 9),))
    allocate = c.allocator(lambda count: tuple(part.new_empty(count) for part in c.batch[1:]))
    return [*c.batch, rows, rows.new_empty(len(rows) + 1), allocate]


def is_ascending(c):
    return [c.x.indices.long().unique(), c.features]


def update(c):
    columns, every_row = c.x.indices.long().unique(), c.rng.random() < 0.5
    kind = c.rng.choice([SgdRule, AdagradRule, RowwiseAdagradRule, AdamRule, FtrlRule])
    tensors, rule = c.tensors(), kind(*[0.5] * len(kind._fields))
    if kind is RowwiseAdagradRule:
        sums = torch.zeros(c.features, dtype=torch.promote_types(c.dtype, torch.float32))
        tensors = WeightAndMoments(tensors.weight, None, sums)
    forms = [(None, c.matrix(c.features)), (columns, c.matrix(len(columns)))]
    gradient = c.rng.choice([*forms, *[(*c.batch, c.matrix(c.rows))] * 2])
    is_deferred = kind is SgdRule and c.rng.random() < 0.5
    deferral = (cpu_module.History(), integers(c.features, dtype=torch.int32))
    rest = (rule, every_row, torch.ones(()), *(deferral if is_deferred else (None, None)))
    return [tensors, gradient, *rest]


def update_all(c):
    return [(tuple(update(c)), LOCK, 0) for _ in range(2)]


def repeat_step(c):
    weight = c.matrix(c.features).requires_grad_()
    optimizer = c.rng.choice([Adagrad, AdamW])([weight])
    weight.grad = c.matrix(c.features)
    optimizer.step()
    parts = optimizer.param_groups, optimizer._checked, optimizer.state, optimizer._slots
    return [*parts, FactoredGradient, len]


def count_columns(c):
    return [c.x.indices, c.features, 1000]


def read_count(c):
    return [torch.zeros(())]


def fingerprint(c):
    return [*c.tensors(), *c.batch]


def catch_up(c):
    stamps, drifts = integers(c.features, dtype=torch.int32), torch.ones(3, 9, dtype=torch.float64)
    return [c.tensors(), c.rng.choice([None, c.x.indices]), stamps, drifts, 3, False]


CALLS = {
    make.__name__: make
    for make in (
        *(validate, validate_all, forward, weight_gradient, sparse_weight_gradient),
        *(values_gradient, bias_gradient, dropout_factors, gather_rows, is_ascending),
        *(update, fingerprint, read_count, count_columns, unit_rows, catch_up, quantized_forward),
        *(checked_copies, copy_as_matrix, copy_and_sum, copy_as_vector, device_if_fit),
        *(product, transposed_product, equal_shares, update_all, repeat_step),
    )
}


def with_wrong_numbers(tensor, rng):
    numbers = tensor.flatten().long().clone()
    if len(numbers) == 0 or rng.random() < 0.2:
        numbers = numbers[torch.randperm(len(numbers))]
    else:
        near = [int(numbers.max()) % 2**62 + by for by in (1, 2, 64)]
        for _ in range(rng.choice([1, 1, 20])):
            numbers[rng.choice([0, -1, rng.randrange(len(numbers))])] = rng.choice(EXTREMES + near)
    return numbers.to(tensor.dtype).view(tensor.shape)


def with_wrong_form(tensor, rng):
    tensor = torch.atleast_1d(tensor)
    changes = [
        lambda: tensor[:-1].clone(),
        lambda: tensor[..., :-1].clone(),
        lambda: tensor[:0].clone(),
        lambda: torch.cat([tensor, tensor[:1]]),
        lambda: tensor.real.to(rng.choice(OTHER_TYPES)),
        lambda: tensor.transpose(0, -1),
        lambda: tensor.flatten(),
        lambda: tensor[None],
        lambda: tensor.new_zeros(1).expand(tensor.shape),
        lambda: tensor.new_zeros(()),
        lambda: tensor.to("meta"),
        lambda: None,
    ]
    return rng.choice(changes)()


def corrupt(argument, rng):
    if isinstance(argument, tuple) and argument:
        at = rng.randrange(len(argument))
        middle = [corrupt(argument[at], rng)] if rng.random() < 0.95 else []
        return (*argument[:at], *middle, *argument[at + 1 :])
    if isinstance(argument, torch.Tensor) and not argument.is_meta:
        holds_indices = argument.dtype in (torch.int32, torch.int64)
        change = with_wrong_numbers if holds_indices and rng.random() < 0.75 else with_wrong_form
        return change(argument, rng)
    if type(argument) is int:
        return rng.choice([*EXTREMES, argument - 1, argument + 1])
    return rng.choice([argument, float("nan"), None])


def fuzz(seed, calls):
    """Counts the outcomes. Any exception but a refusal passes through."""
    rng, outcomes = random.Random(seed), collections.Counter()
    torch.manual_seed(seed)
    for _ in range(calls):
        cpu_module.use_instruction_set(rng.choice(cpu_module.instruction_sets()))
        switches = (rng.random() < 0.5 for _ in range(2))
        cpu_module.pin_strategy(rng.randrange(len(cpu_module.methods)), *switches, rng.randrange(4))
        torch.set_num_threads(rng.randint(1, 3))
        name = rng.choice(list(CALLS))
        arguments = CALLS[name](Case(rng))
        for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
            at = rng.randrange(rng.choice([2, 100])) % len(arguments)
            arguments[at] = corrupt(arguments[at], rng)
        try:
            getattr(cpu_module, name)(*arguments)
            outcomes[name, "answered"] += 1
        except REFUSALS:
            outcomes[name, "refused"] += 1
    return outcomes


if __name__ == "__main__":
    faulthandler.enable()
    deadline, total = time.monotonic() + float(sys.argv[1]), collections.Counter()
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()):
        print("seed", seed, end="\r", flush=True)
        total += fuzz(seed, 500)
    for (name, outcome), count in sorted(total.items()):
        print(f"{name:24}{outcome:10}{count:8,}")
    print(f"{total.total():,} calls to {cpu_module.__file__}")
