"""Finds what holds a parameter. PyTorch keeps no list, and the garbage collector does."""

import gc
from typing import TypeVar

import torch
from torch import Tensor

_Kind = TypeVar("_Kind")


def alive(kind: type[_Kind]) -> list[_Kind]:
    gc.collect()
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def holds(optimizer: torch.optim.Optimizer, parameter: Tensor) -> bool:
    groups = vars(optimizer).get("param_groups", ())
    return any(held is parameter for group in groups for held in group["params"])
