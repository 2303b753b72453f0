"""From class ids or a sparse matrix to the targets of a loss, or the classes to leave out."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.dense import as_tensor
from sparse_linear._batch.frames import is_sparse_frame, matrix_of
from sparse_linear._batch.parts import signed
from sparse_linear._core.coordinates import offsets_of_lengths
from sparse_linear._core.private import is_transforming
from sparse_linear._ops.checks import device_error
from sparse_linear._sampled.operands import Operands, checked_matrix

IGNORED = -100
_ROUNDING = 1e-6  # by which a computed probability may pass 1
_FOR_LISTS = "For several labels in a row, pass sl.multi_hot(labels, out_features)."


class Targets(NamedTuple):
    matrix: SparseBatch  # no position is stored twice, and the values are at least float32
    kept: Tensor | None  # the rows of `h` that it has, unless it has them all


def checked_targets(targets: Any, operands: Operands, is_binary: bool) -> Targets:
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
    stored = checked_matrix("targets", targets, operands).to(dtype)
    matrix = without_repeats(stored)
    if is_binary:
        matrix = _checked_labels(matrix, stored)
    # A stored zero stays only for its own gradient. It makes NaN of a class ruled out with -inf.
    may_need_zeros = matrix.values.requires_grad or is_transforming()
    return Targets(matrix if may_need_zeros else without_zeros(matrix), None)


def without_repeats(x: SparseBatch) -> SparseBatch:
    return x.coalesce() if x._has_repeats() else x


def without_zeros(x: SparseBatch) -> SparseBatch:
    if (is_kept := x.values != 0).all():
        return x
    offsets = offsets_of_lengths(is_kept)[x.offsets]
    return trusted_batch(offsets, x.indices[is_kept], x.values[is_kept], x.shape)


def _checked_labels(matrix: SparseBatch, stored: SparseBatch) -> SparseBatch:
    """Outside 0 to 1 the binary loss has no lower bound, so training would run away."""
    numbers = _numbers_of(matrix)
    if (is_valid := (numbers >= 0) & (numbers <= 1 + _ROUNDING)).all():
        return matrix
    if ((given := _numbers_of(stored)) == (given != 0)).all():  # a repeated label counts once
        return matrix.with_values(matrix.values.clamp(max=1))
    raise ValueError(
        f"the targets of a binary loss must be from 0 to 1, but one is {numbers[~is_valid][0]:g}. "
        "For counts, ratings or signs, pass x > 0, or x.with_values(x.values > 0) if x is a batch."
    )


def _numbers_of(x: SparseBatch) -> Tensor:
    """Only to check them, which vmap would not allow of its own tensors."""
    return torch.func.debug_unwrap(x.values).detach()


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
