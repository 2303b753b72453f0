"""What the scripts beside this share. Usage: SCRIPT RANK RANKS FOLDER CASE..."""

import os
import sys
import warnings
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import sparse_linear as sl

RANK, RANKS, FOLDER = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])


def model_of(seed, features=50, width=8, sparse_grad=True, dtype=torch.float64):
    torch.manual_seed(seed)
    first = sl.SparseLinear(features, width, dtype=dtype, sparse_grad=sparse_grad)
    return nn.Sequential(first, nn.Tanh(), nn.Linear(width, 2, dtype=dtype))


def batch(step, rank, features=50):
    """On some steps one rank has no rows, and on some neither has."""
    rows = 0 if step % 7 == 6 or (step + rank) % 3 == 2 else 3 + rank
    random = torch.Generator().manual_seed(3 * step + rank)
    return sl.multi_hot((torch.rand(rows, 4, generator=random) ** 3 * features).long(), features)


def deferring(model):
    return sl.optim.AdamW(model.parameters(), 0.05, weight_decay=0.1, updates="deferred")


def train(model, optimizer, ranks, features=50, norm_type=2):
    for step in range(0, 14, 2):
        optimizer.zero_grad()
        for part in (step, step + 1):
            with getattr(model, "no_sync", nullcontext)() if part == step else nullcontext():
                (
                    sum(model(batch(part, r, features)).sin().sum() for r in ranks) / len(ranks)
                ).backward()
        sl.optim.clip_grad_norm_(model.parameters(), 0.5, norm_type)
        optimizer.step()


def assert_replicas_equal(model):
    for tensor in model.state_dict().values():
        first = tensor.clone()
        dist.broadcast(first, 0)
        assert torch.equal(tensor, first)


def run(cases):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "deferral is off|sparse_linear")
    options = {"rank": RANK, "world_size": RANKS, "timeout": timedelta(seconds=90)}
    dist.init_process_group("gloo", f"file://{FOLDER}/store{RANKS}", **options)
    for case in sys.argv[4:]:
        cases[case]()
        print("passed", case, flush=True)
    os._exit(0)  # the group may be broken by now
