"""Times a step on two ranks with the weight sharded and with it replicated, and measures memory.

Each contender gets new processes, with one thread each, which talk through gloo on the loopback
interface. TorchRec's sharded table joins the Adagrad race if it is installed. Linux only.
"""

import argparse
import importlib.util
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from harness import measure, report, workloads
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

import sparse_linear as sl
from parts.ranks import loopback_bytes

RANKS, RATE, WIDTH, EPS = 2, 0.1, 64, 1e-3
REPLICATED = "replicated"
OPTIMIZERS = {
    "adamw": lambda parameters: sl.optim.AdamW(parameters, RATE, eps=EPS, updates="deferred"),
    "adagrad": lambda parameters: sl.optim.Adagrad(parameters, RATE, eps=EPS),
}

Step = Callable[[Any, Tensor], Tensor]


def ours(name: str, options: argparse.Namespace) -> tuple[Step, Callable[..., Any]]:
    device = "cpu" if name == REPLICATED else "meta"
    layer = sl.SparseLinear(options.features, WIDTH, device=device)
    if name != REPLICATED:
        sl.distributed.shard(layer, init_device_mesh("cpu", (RANKS,)), dim=int(name[-1]))
    for parameter in layer.parameters():
        parameter.detach().zero_()
    model = sl.distributed.DistributedDataParallel(layer, init_sync=False)  # that takes a copy
    optimizer = OPTIMIZERS[options.optimizer]([layer.weight])

    def step(x: Any, upstream: Tensor) -> Tensor:
        model.zero_grad()
        (out := model(x)).backward(upstream)
        optimizer.step()
        return out.detach()

    return step, sl.as_batch


def torchrec(name: str, options: argparse.Namespace) -> tuple[Step, Callable[..., Any]]:
    """Its update is fused into the backward pass."""
    import torchrec
    from torchrec.distributed import DistributedModelParallel, sharding_plan, types
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    table = torchrec.EmbeddingBagConfig(
        options.features, WIDTH, "table", feature_names=["x"], init_fn=torch.nn.init.zeros_
    )
    bags = torchrec.EmbeddingBagCollection([table], is_weighted=True, device=torch.device("meta"))
    apply_optimizer_in_backward(torch.optim.Adagrad, bags.parameters(), {"lr": RATE, "eps": EPS})
    is_by_rows = name.endswith("rows")
    how = sharding_plan.row_wise() if is_by_rows else sharding_plan.column_wise([*range(RANKS)])
    plan = sharding_plan.construct_module_sharding_plan(
        bags, {"table": how}, local_size=RANKS, world_size=RANKS, device_type="cpu"
    )
    model = DistributedModelParallel(
        bags, device=torch.device("cpu"), plan=types.ShardingPlan({"": plan})
    )

    def convert(matrix: Any) -> Any:
        x = sl.as_batch(matrix)
        return torchrec.KeyedJaggedTensor(["x"], x.indices.long(), x.values, x.offsets.diff())

    def step(x: Any, upstream: Tensor) -> Tensor:
        (out := model(x).values()).backward(upstream)
        return out.detach()

    return step, convert


def work(rank: int, name: str, options: argparse.Namespace, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    shape = workloads.Shape(options.rows, options.features, per_row=100, width=WIDTH, skew=1.0)
    batches = workloads.synthetic("", shape, options.steps * RANKS).batches[rank::RANKS]
    upstream = torch.randn(options.rows, WIDTH, generator=torch.Generator().manual_seed(rank))
    step, convert = (torchrec if name.startswith("TorchRec") else ours)(name, options)
    seconds, sent = [], []
    for x in map(convert, batches):
        dist.barrier()
        start, before = time.perf_counter(), loopback_bytes()
        out = step(x, upstream)
        dist.barrier()
        seconds.append(time.perf_counter() - start)
        sent.append((loopback_bytes() - before) / RANKS)
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if rank == 0:
        medians = {"seconds": statistics.median(seconds), "bytes": statistics.median(sent)}
        torch.save((out, {"name": name, "peak": int(peak), **medians}), f"{folder}/result.pt")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--features", type=workloads.positive, default=4_000_000)
    add("--rows", type=workloads.positive, default=512, help="on each rank")
    add("--steps", type=workloads.positive, default=40)
    add("--optimizer", choices=OPTIMIZERS, default="adamw")
    options = report.parse(parser)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    names = [REPLICATED, "sharded, dim=0", "sharded, dim=1"]
    if options.optimizer == "adagrad" and importlib.util.find_spec("torchrec"):
        names += ["TorchRec, by rows", "TorchRec, by columns"]
    outputs, results = [], []
    for name in names:
        report.progress(name)
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(work, (name, options, folder), RANKS)
            out, result = torch.load(f"{folder}/result.pt")
        outputs.append(out)
        measure.require_close(f"the last output of {name}", out, outputs[0])
        results.append(result)
    lines = [["", "ms a step", "/ replicated", "peak MB", "/ replicated", "MB sent by a rank"]]
    for r in results:
        times = f"{r['seconds'] * 1e3:.1f}", f"{r['seconds'] / results[0]['seconds']:.2f}"
        memory = report.megabytes(r["peak"]), f"{r['peak'] / results[0]['peak']:.2f}"
        lines.append([r["name"], *times, *memory, report.megabytes(r["bytes"])])
    report.print_table(lines)
    report.save({"steps": results}, options)
