"""Times an output layer for many classes: predicting half of a document's words from the rest.

All contenders start from the same weights and see the same batches, already split and in their own
formats. Each is then judged by the exact loss on held-out documents.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import measure, report, workloads
from torch import Tensor, nn
from torch.nn import functional

import sparse_linear as sl

# isort: split
import text_data

WIDTH, BATCH = 128, 256
OURS, BY_HAND, DENSE = "SampledLinear", "sampled by hand", "nn.Linear"
Pair = tuple[sl.SparseBatch, sl.SparseBatch]


class Training:
    def __init__(self, corpus: text_data.Corpus, options: argparse.Namespace) -> None:
        torch.manual_seed(0)
        self.device, self.negatives = options.device, options.negatives
        self.rate = options.rate
        counts = sl.as_batch(workloads.canonical(corpus.counts)).to(torch.float32)
        if not options.repeats:
            counts = counts.with_values(counts.values.sign())
        train, self.words = counts[corpus.train], counts.shape[1]
        self.frequencies = ((train.sum(0) + 1) ** 0.75).to(self.device)
        orders = (torch.randperm(len(train)) for _ in range(options.epochs))
        self.batches = [self.split(train[rows]) for order in orders for rows in order.split(BATCH)]
        self.held_out = self.split(counts[corpus.test])
        self.start = nn.ModuleList(
            [
                sl.SparseLinear(self.words, WIDTH),
                sl.SampledLinear(WIDTH, self.words),
            ]
        ).to(self.device)
        if not options.plain_start:
            self.start[1].bias.data.copy_((train.sum(0) + 1).log())
        self.losses: dict[str, float] = {}

    def split(self, documents: sl.SparseBatch) -> Pair:
        """The targets are scaled so that the summed loss is in nats a word."""
        seen, wanted = text_data.halves(documents)
        wanted = wanted.with_values(wanted.values / wanted.values.sum())
        seen = sl.normalize(seen.with_values(seen.values.log1p()))
        return seen.to(self.device), wanted.to(self.device)

    def seconds_of(self, name: str) -> float:
        torch.manual_seed(1)
        first, head = model = copy.deepcopy(self.start)
        if name == BY_HAND:
            head.bias = nn.Parameter(head.bias.detach()[:, None].clone())
        sparse = [p for p in head.parameters() if name == BY_HAND]
        ours = [p for p in model.parameters() if all(p is not other for other in sparse)]
        deferred = sl.optim.AdamW(ours, self.rate, updates="deferred")
        optimizers = [deferred, *([torch.optim.SparseAdam(sparse, self.rate)] if sparse else [])]
        loss_of = {OURS: self.ours, BY_HAND: self.by_hand(), DENSE: self.dense}[name]
        batches = [(x, y if name == OURS else _coordinates(y)) for x, y in self.batches]

        def train(_: None) -> None:
            for seen, wanted in batches:
                model.zero_grad()
                loss_of(head, first(seen).tanh(), wanted).backward()
                for optimizer in optimizers:
                    optimizer.step()
            deferred.flush()

        seconds = measure.seconds_of(train, None, self.device)
        head.bias = nn.Parameter(head.bias.detach().flatten())
        self.losses[name] = self.exact_loss(first, head)
        report.progress(f"{name}: {self.losses[name]:.3f} nats after {seconds:.2f} s")
        return seconds

    def ours(self, head: Any, h: Tensor, wanted: sl.SparseBatch) -> Tensor:
        return head.cross_entropy(
            h, wanted, negatives=self.negatives, frequencies=self.frequencies, reduction="sum"
        )

    def dense(self, head: Any, h: Tensor, wanted: tuple[Tensor, ...]) -> Tensor:
        rows, columns, shares = wanted
        logits = functional.linear(h, head.weight, head.bias)
        return -(logits.log_softmax(1)[rows, columns] * shares).sum()

    def by_hand(self) -> Callable[..., Tensor]:
        """The same estimate of the softmax, with `F.embedding(sparse=True)`."""
        chances = self.frequencies.double() / self.frequencies.double().sum()
        bounds, corrections = chances.cumsum(0), (self.negatives * chances).log().float()

        def loss(head: Any, h: Tensor, wanted: tuple[Tensor, ...]) -> Tensor:
            rows, columns, shares = wanted
            points = torch.rand(self.negatives, dtype=torch.float64, device=h.device)
            drawn = torch.searchsorted(bounds, points).clamp(max=self.words - 1)
            drawn, times = drawn.unique(return_counts=True)
            ids, sizes = torch.cat([columns, drawn]), [len(columns), len(drawn)]
            of_targets, of_drawn = functional.embedding(ids, head.weight, sparse=True).split(sizes)
            biases = functional.embedding(ids, head.bias, sparse=True)[:, 0].split(sizes)
            logits = torch.linalg.vecdot(h.index_select(0, rows), of_targets) + biases[0]
            others = functional.linear(h, of_drawn, biases[1] + times.log() - corrections[drawn])
            slots = torch.searchsorted(drawn, columns).clamp(max=len(drawn) - 1)
            is_hit = drawn[slots] == columns
            others[rows[is_hit], slots[is_hit]] = -1e30
            total = others.logsumexp(1)
            top = total.detach().scatter_reduce(0, rows, logits.detach(), "amax")
            sums = (total - top).exp().index_add(0, rows, (logits - top[rows]).exp())
            return (((sums.log() + top).index_select(0, rows) - logits) * shares).sum()

        return loss

    @torch.no_grad()
    def exact_loss(self, first: Any, head: Any) -> float:
        seen, wanted = self.held_out
        return head.cross_entropy(first(seen).tanh(), wanted, reduction="sum").item()

    def check(self) -> None:
        """The judge, and its gradients, against plain PyTorch."""
        (first, head), (seen, wanted) = copy.deepcopy(self.start), self.batches[0]
        h = first(seen).tanh().detach().requires_grad_()
        ours = head.cross_entropy(h, wanted, reduction="sum")
        theirs = self.dense(head, h, _coordinates(wanted))
        results = ([loss, *torch.autograd.grad(loss, (h, head.weight))] for loss in (ours, theirs))
        for got, want in zip(*results, strict=True):
            measure.require_close("the exact loss", got, want.detach())


def _coordinates(x: sl.SparseBatch) -> tuple[Tensor, ...]:
    return torch.repeat_interleave(x.offsets.diff()).long(), x.indices.long(), x.values


def race_exact(training: Training, options: argparse.Namespace) -> report.Row:
    """Forward and backward over every class, with one class id for each row."""
    h = torch.randn(options.exact_rows, WIDTH, device=options.device)
    batch = (h, torch.randint(training.words, (len(h),), device=options.device))
    names = [OURS, DENSE] + ["linear_cross_entropy"] * hasattr(nn, "LinearCrossEntropyOptions")
    makers = {name: partial(_exact_task, name, training.words, options.device) for name in names}
    tasks = {name: make() for name, make in makers.items()}
    answers = {name: task.run(batch) for name, task in tasks.items()}
    for name in names:
        for got, want in zip(answers[name], answers[DENSE], strict=True):
            measure.require_close(name, got, want.detach())
    del answers
    rounds = measure.in_turns(
        {n: partial(measure.seconds_of, t.run, batch, options.device) for n, t in tasks.items()}, 3
    )
    results = report.timings(rounds, OURS)
    lines = [[f"exact loss of {len(h):,} rows", "seconds", report.RATIO_HEADING, "peak MB"]]
    for name, result in results.items():
        result["peak_bytes"] = peak = measure.peak_bytes(makers[name], batch, options.device)
        times = (f"{result['seconds']:.2f}", report.ratio_cell(result))
        lines.append([name, *times, report.megabytes(peak)])
    report.print_table(lines)
    return results


def _exact_task(name: str, classes: int, device: torch.device) -> measure.Task:
    torch.manual_seed(0)
    head = sl.SampledLinear(WIDTH, classes, bias=False, device=device)

    def run(batch: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        h, ids = batch[0].detach().requires_grad_(), batch[1]
        if name == OURS:
            loss = head.cross_entropy(h, ids)
        elif name == DENSE:
            loss = functional.cross_entropy(head(h), ids)
        else:
            chunked = nn.LinearCrossEntropyOptions()
            loss = functional.linear_cross_entropy(h, head.weight, ids, options=chunked)
        return loss, *torch.autograd.grad(loss, (h, head.weight))

    return measure.Task(run, lambda batch: batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        help="as for examples/text_classifier.py (default: Python's standard library)",
    )
    add("--negatives", type=workloads.positive, default=2048)
    add("--rate", type=float, default=3e-3, help="the learning rate")
    add("--plain-start", action="store_true", help="do not start the bias at the log frequencies")
    add("--repeats", action="store_true", help="count a word each time that a document has it")
    add("--epochs", type=workloads.positive, default=2)
    add("--rounds", type=workloads.positive, default=3)
    add("--peers", nargs="*", choices=(BY_HAND, DENSE), default=(BY_HAND, DENSE))
    add("--exact-rows", type=workloads.positive, default=1024)
    options = report.parse(parser)
    corpus = workloads.corpus(options.data)
    training = Training(corpus, options)
    training.check()
    timers = {name: partial(training.seconds_of, name) for name in (OURS, *options.peers)}
    results = report.timings(measure.in_turns(timers, options.rounds), OURS)

    lines = [["training", "seconds", report.RATIO_HEADING, "held-out nats a word"]]
    for name, result in results.items():
        result["loss"] = training.losses[name]
        times = (f"{result['seconds']:.2f}", report.ratio_cell(result))
        lines.append([name, *times, f"{result['loss']:.3f}"])
    report.print_table(lines)
    report.save({"training": results, "exact": race_exact(training, options)}, options)
    report.print_machine(options.device)
