"""Trains a first layer that is divided among the ranks, and resumes it on any number of them.

    torchrun --standalone --nproc-per-node 2 examples/sharded.py FOLDER

Each save goes to a new folder, since saving over a checkpoint would spoil it if the job died.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from data_parallel import FEATURES, batch_for
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh

import sparse_linear as sl


def whole_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. PyTorch writes `.metadata` last, when every rank's part is on disk."""
    return sorted(path.parent for path in folder.glob("step-*/.metadata"))


def save(state: dict[str, Any], folder: Path, step: int) -> None:
    dcp.save(state, checkpoint_id=folder / f"step-{step:012}")
    if not dist.is_initialized() or dist.get_rank() == 0:
        for older in whole_checkpoints(folder)[:-1]:
            shutil.rmtree(older)


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    of_model, of_optimizer = get_state_dict(model, optimizer)
    return {"model_state_dict": of_model, "optim_state_dict": of_optimizer}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the checkpoints; every rank must see it")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    dist.init_process_group("gloo" if options.device == "cpu" else "nccl")
    mesh, rank = init_device_mesh(options.device, (dist.get_world_size(),)), dist.get_rank()

    torch.manual_seed(0)
    first = sl.SparseLinear(FEATURES, 32, device="meta")
    model = nn.Sequential(sl.distributed.shard(first, mesh), nn.ReLU(), nn.Linear(32, 2))
    model = sl.distributed.DistributedDataParallel(model.to(options.device))
    optimizer = sl.optim.AdamW(model.parameters(), lr=0.01, updates="deferred")
    done = 0
    if checkpoints := whole_checkpoints(options.folder):
        dcp.load(state := state_of(model, optimizer), checkpoint_id=checkpoints[-1])
        set_state_dict(model, optimizer, **state)
        done = int(checkpoints[-1].name.removeprefix("step-"))
        print(f"rank {rank} resumes after step {done}", flush=True)

    for step in range(done + 1, options.steps + 1):
        x, labels = (part.to(options.device) for part in batch_for(step, rank))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        if step % options.save_every == 0 or step == options.steps:
            save(state_of(model, optimizer), options.folder, step)
            if rank == 0:
                print(f"step {step}: loss {loss.item():.4f}, saved", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
