"""From class ids or a sparse matrix to the targets of a loss."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.dense import as_tensor
from sparse_linear._batch.frames import is_sparse_frame, matrix_of
from sparse_linear._batch.parts import signed
from sparse_linear._ops.checks import device_error
from sparse_linear._ops.sampled import Operands, as_rows, checked_positions

IGNORED = -100
_FOR_LISTS = "For several labels in a row, pass sl.multi_hot(labels, out_features)."


class Targets(NamedTuple):
    matrix: SparseBatch  # no position is stored twice, and the values are at least float32
    kept: Tensor | None  # the rows of `h` that it has, unless it has them all


def checked_targets(targets: Any, operands: Operands) -> Targets:
    dtype = torch.promote_types(operands.h.dtype, torch.float32)
    if is_sparse_frame(targets):
        targets = matrix_of(targets, "targets")
    if not isinstance(targets, SparseBatch | Tensor) and not sp.issparse(targets):
        if isinstance(targets, list | tuple) and len({*map(np.shape, targets)}) > 1:
            raise ValueError(f"the rows of targets differ in length. {_FOR_LISTS}")
        targets = as_tensor(targets, "targets", _FOR_LISTS).to(operands.h.device)
    if isinstance(targets, Tensor) and targets.layout == torch.strided:
        if targets.shape != operands.shape:
            return _from_ids(targets, operands, dtype)
        if targets.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "these dense targets need a gradient, which their zeros would not get. Detach "
                "them, or use torch.nn.functional on head(h)."
            )
    matrix = as_rows(checked_positions("targets", targets, operands)).to(dtype)
    return Targets(matrix.coalesce() if matrix._has_repeats() else matrix, None)


def _from_ids(ids: Tensor, operands: Operands, dtype: torch.dtype) -> Targets:
    shape, classes = operands.shape[:-1], operands.shape[-1]
    if ids.shape != shape:
        raise ValueError(
            f"targets must be class ids of shape {tuple(shape)} or a matrix of shape "
            f"{tuple(operands.shape)}, but have shape {tuple(ids.shape)}. {_FOR_LISTS}"
        )
    if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        raise TypeError(
            f"class ids must be integers, but are {ids.dtype}. Cast them, with {IGNORED} for any "
            "that is missing."
        )
    if ids.device != operands.h.device:
        raise device_error("`targets` argument", ids, operands.h)
    ids = signed(ids.flatten())
    ids = ids if ids.is_floating_point() else ids.long()
    is_kept = ids != IGNORED
    if (is_bad := is_kept & ((ids < 0) | (ids >= classes))).any():
        row = int(is_bad.nonzero()[0])
        raise IndexError(
            f"the target of row {row} is {int(ids[row])}, but there are {classes} classes, so it "
            f"must be in [0, {classes}), or {IGNORED} to ignore the row"
        )
    kept = None if is_kept.all() else is_kept.nonzero()[:, 0]
    ids = (ids if kept is None else ids[kept]).long().contiguous()
    offsets = torch.arange(len(ids) + 1, device=ids.device)
    ones = torch.ones(len(ids), dtype=dtype, device=ids.device)
    return Targets(trusted_batch(offsets, ids, ones, torch.Size((len(ids), classes))), kept)
