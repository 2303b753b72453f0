"""Data-parallel training that survives the loss of a rank.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/data_parallel.py FOLDER

After a restart it resumes from the checkpoint in FOLDER, and ends as if it had not stopped.
"""

import argparse
import os
import signal
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import sparse_linear as sl

FEATURES = 50_000


def batch_for(step: int, rank: int) -> tuple[sl.SparseBatch, Tensor]:
    """It depends only on the step and the rank, so a resumed run sees the same data."""
    random = torch.Generator().manual_seed(step * 1000 + rank)
    labels = torch.randint(2, (64,), generator=random)
    ranks = (torch.rand(64, 20, generator=random) ** 4 * (FEATURES // 2)).long()
    return sl.multi_hot(2 * ranks + labels[:, None], FEATURES), labels


def save(checkpoint: dict[str, Any], path: Path) -> None:
    """The earlier checkpoint stays until this one is whole on disk."""
    unfinished = path.with_suffix(".unfinished")
    with unfinished.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def join_group(device: torch.device, attempt: int) -> None:
    store, rank, ranks = next(dist.rendezvous("env://"))
    dist.init_process_group(
        "gloo" if device.type == "cpu" else "nccl",
        store=dist.PrefixStore(f"attempt {attempt}", store),  # it still lists the dead ranks
        rank=rank,
        world_size=ranks,
        timeout=timedelta(seconds=120),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the checkpoint; every rank must see it")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--kill-at", type=int, help="kill the last rank at this step, once")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun; see --help")
    device = torch.device("cpu")
    if options.device != "cpu":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    join_group(device, attempt)
    rank = dist.get_rank()

    torch.manual_seed(0)
    first = sl.SparseLinear(FEATURES, 32)
    model = nn.Sequential(first, nn.ReLU(), nn.Linear(32, 2)).to(device)
    optimizer = sl.optim.AdamW(model.parameters(), lr=0.01, updates="deferred")
    options.folder.mkdir(parents=True, exist_ok=True)
    path, done = options.folder / "checkpoint.pt", 0
    if path.exists():
        checkpoint = torch.load(path, map_location=device, weights_only=True)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        done = checkpoint["step"]
        print(f"rank {rank} resumes after step {done}", flush=True)
    parallel = sl.distributed.DistributedDataParallel(model)

    for step in range(done + 1, options.steps + 1):
        if (step, attempt, rank) == (options.kill_at, 0, dist.get_world_size() - 1):
            os.kill(os.getpid(), signal.SIGKILL)
        x, labels = (part.to(device) for part in batch_for(step, rank))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(parallel(x), labels)
        loss.backward()
        optimizer.step()
        if rank == 0 and (step % options.save_every == 0 or step == options.steps):
            states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save({"step": step, **states}, path)
            print(f"step {step}: loss {loss.item():.4f}, saved", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
