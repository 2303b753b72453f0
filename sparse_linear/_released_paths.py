"""A pickle names each function and class by its module, so released paths stay importable."""

import sys

import torch

import sparse_linear.optim as optim
from sparse_linear._batch import SparseBatch, conversion, encoders, operations
from sparse_linear._ops import addmm

sys.modules.update(
    {
        "sparse_linear._convert": conversion,
        "sparse_linear._encode": encoders,
        "sparse_linear._functional": addmm,
        "sparse_linear._operations": operations,
        "sparse_linear.optim._algorithms": optim,
    }
)
torch.serialization.add_safe_globals([(SparseBatch, "sparse_linear._batch.SparseBatch")])
