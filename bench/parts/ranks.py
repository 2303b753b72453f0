"""Times a data-parallel step at 1 and 2 ranks on this computer, and counts the bytes it sends.

Ranks have one thread each and talk through gloo on the loopback interface. Bytes are those that the
interface carried, so nothing else may be using it. Linux only.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from harness import measure, report, workloads
from peers.layers import OURS, EmbeddingBag, Ours
from torch.nn.parallel import DistributedDataParallel

import sparse_linear as sl

RATE, STEPS = 0.1, 8


class Layer(sl.SparseLinear):
    convert = Ours.convert


class SparseBag(torch.nn.Module):
    parts, convert = EmbeddingBag.parts, EmbeddingBag.convert

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        options = {"mode": "sum", "sparse": True, "include_last_offset": True}
        self.table = torch.nn.EmbeddingBag(features, width, **options)
        self.bias = torch.nn.Parameter(torch.zeros(width))

    @property
    def weight(self) -> torch.Tensor:
        return self.table.weight

    def forward(self, x: list[torch.Tensor]) -> torch.Tensor:
        offsets, indices, values = x
        return self.table(indices, offsets, values) + self.bias


CONTENDERS = {
    OURS: (Layer, sl.distributed.DistributedDataParallel),
    "dense gradient": (Layer, DistributedDataParallel),
    "EmbeddingBag, sparse": (SparseBag, DistributedDataParallel),
}


def loopback_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == "lo:")


def work(rank: int, ranks: int, shape: workloads.Shape, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    batches = workloads.synthetic("", shape, STEPS * ranks).batches
    upstream = torch.randn(shape.rows, shape.width, generator=torch.Generator().manual_seed(0))
    want = -RATE / ranks * (sum(batches).T @ upstream.numpy())
    results = []
    for name, (make, wrap) in CONTENDERS.items():
        layer = make(shape.features, shape.width)
        layer.weight.data.zero_()
        model = wrap(layer)
        optimizer = (sl.optim if name == OURS else torch.optim).SGD(model.parameters(), RATE)
        seconds, sent = [], []
        for x in map(layer.convert, batches[rank::ranks]):
            dist.barrier()
            start, before = time.perf_counter(), loopback_bytes()
            optimizer.zero_grad()
            model(x).backward(upstream)
            optimizer.step()
            dist.barrier()
            seconds.append(time.perf_counter() - start)
            sent.append((loopback_bytes() - before) / ranks)
        measure.require_close(f"the weight trained with {name}", layer.weight, want)
        medians = {"seconds": statistics.median(seconds), "bytes": statistics.median(sent)}
        results.append({"name": name, "ranks": ranks, **medians})
    if rank == 0:
        torch.save(results, f"{folder}/results.pt")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=workloads.positive, default=1_000_000)
    parser.add_argument("--rows", type=workloads.positive, default=512, help="on each rank")
    options = report.parse(parser)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    shape = workloads.Shape(options.rows, options.features, per_row=100, width=64, skew=1.0)
    results, lines = [], [["", "ranks", "ms a step", "time / ours", "MB sent by a rank"]]
    for ranks in (1, 2):
        report.progress(f"{ranks} of 2 ranks")
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(work, (ranks, shape, folder), ranks)
            results += (measured := torch.load(f"{folder}/results.pt"))
        for r in measured:
            times = f"{r['seconds'] * 1e3:.1f}", f"{r['seconds'] / measured[0]['seconds']:.2f}"
            lines.append([r["name"], str(ranks), *times, report.megabytes(r["bytes"])])
    report.print_table(lines)
    report.save({"steps": results}, options)
