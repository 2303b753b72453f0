"""Times whole steps of models of embedding tables, converted and with deferred AdamW.

The peers are the stock model with SparseAdam and with fused dense AdamW, whose weights ours must
match. FBGEMM's table joins in if it is installed, with Adagrad, which is its only such rule on a
CPU. Ids follow a Zipf distribution. Deferred AdamW is charged its mean, with the final flush.
"""

import argparse
import copy
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import torch
from harness import measure, report
from harness.measure import Task
from harness.trials import EPS
from harness.workloads import positive
from peers.layers import fbgemm_tables
from torch import Tensor, nn

import sparse_linear as sl


class Case(NamedTuple):
    tables: tuple[int, ...]
    width: int
    rows: int
    per_bag: int = 0  # none, for one id a row


CASES = {
    "two tables": Case((162_000, 59_000), 64, 1024),
    "long bags": Case((1_000_000,), 32, 128, per_bag=400),
    "26 tables": Case((100_000,) * 26, 16, 2048),
    "small table": Case((1000,), 16, 256),
}
OURS, UNCONVERTED = "converted", "unconverted, sparse=True"
SPARSE, DENSE, FBGEMM = "SparseAdam", "fused AdamW", "FBGEMM's Adagrad"
CHECKED_STEPS = 3


def task_of(name: str, start: nn.ModuleList, upstream: Tensor) -> tuple[Task, nn.ModuleList]:
    model = copy.deepcopy(start)
    for table in model:
        table.sparse = name in (SPARSE, UNCONVERTED)
    if name == SPARSE:
        optimizer = torch.optim.SparseAdam(model.parameters(), eps=EPS)
    elif name == DENSE:
        optimizer = torch.optim.AdamW(model.parameters(), eps=EPS, fused=True)
    else:
        model = sl.convert(model) if name == OURS else model
        optimizer = sl.optim.AdamW(model.parameters(), eps=EPS, updates="deferred")

    upstreams = [part.contiguous() for part in upstream.chunk(len(model), 1)]

    def step(ids: list[Tensor]) -> None:
        optimizer.zero_grad()
        outputs = [table(each) for table, each in zip(model, ids, strict=True)]
        torch.autograd.backward(outputs, upstreams)
        optimizer.step()

    return Task(step, list, getattr(optimizer, "flush", None)), model


def fbgemm_task(case: Case, upstream: Tensor) -> Task:
    tables = fbgemm_tables([(size, case.width) for size in case.tables], upstream.device)
    starts = torch.arange(len(case.tables) * case.rows + 1, device=upstream.device)
    offsets = starts * max(case.per_bag, 1)
    return Task(
        lambda ids: tables(ids, offsets).backward(upstream), lambda ids: torch.cat(ids).view(-1)
    )


def draws_from(size: int) -> Callable[..., Tensor]:
    bounds, ids = (1 / torch.arange(1.0, size + 1)).cumsum(0), torch.randperm(size)
    return lambda *shape: ids[torch.searchsorted(bounds[:-1], torch.rand(shape) * bounds[-1])]


def race(name: str, options: argparse.Namespace) -> dict[str, report.Row]:
    report.progress(name)
    torch.manual_seed(0)
    case, device = CASES[name], options.device
    kind, bag = (nn.EmbeddingBag, [case.per_bag]) if case.per_bag else (nn.Embedding, [])
    start = nn.ModuleList(kind(size, case.width, device=device) for size in case.tables)
    ids = [draws_from(size)(options.batches, case.rows, *bag).to(device) for size in case.tables]
    batches = list(zip(*ids, strict=True))
    upstream = torch.randn(case.rows, case.width * len(case.tables), device=device)
    tasks, moves = {}, {}
    for each in (OURS, UNCONVERTED, SPARSE, DENSE):
        tasks[each], model = task_of(each, start, upstream)
        for batch in batches[:CHECKED_STEPS]:
            tasks[each].run(batch)
        moves[each] = (model[-1].weight - start[-1].weight).detach()
    for each in (OURS, UNCONVERTED):
        measure.require_close(f"the update of the {each} model", moves[each], moves[DENSE], 0.1)
    if find_spec("fbgemm_gpu"):
        with report.leaving_out_on_failure(FBGEMM, OURS):
            tasks[FBGEMM] = fbgemm_task(case, upstream)
    return report.timings(measure.race_by_round(tasks, batches, options.seconds, device), OURS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--batches", type=positive, default=300)
    options = report.parse(parser)
    results = {name: race(name, options) for name in options.cases}
    peers = [
        name for name in (SPARSE, DENSE, FBGEMM, UNCONVERTED) if name in results[options.cases[0]]
    ]
    lines = [["Model", "Ours, ms", *peers]]
    for name, result in results.items():
        ratios = (report.ratio_cell(result[peer]) for peer in peers)
        lines.append([name, f"{result[OURS]['seconds'] * 1e3:.2f}", *ratios])
    report.print_table(lines)
    report.save({"models": results}, options)
