"""Keeps a weight for the backward pass, out of the sight of saved-tensor hooks if it is deferred.

Activation checkpointing and offloading read each saved tensor, which would end the deferral.
"""

from typing import Any

from torch import Tensor

from sparse_linear._compat import version_of
from sparse_linear._training.shards import local_of
from sparse_linear._training.state import state_of


def save_with_weight(ctx: Any, *tensors: Tensor | None, weight: Tensor | None) -> None:
    if weight is None or state_of(local_of(weight)) is None:
        ctx.kept = None
        ctx.save_for_backward(*tensors, weight)
    else:
        ctx.kept = weight, version_of(weight)
        ctx.save_for_backward(*tensors)


def saved_with_weight(ctx: Any) -> tuple[Any, ...]:
    if ctx.kept is None:
        return ctx.saved_tensors  # type: ignore[no-any-return]
    weight, version = ctx.kept
    if version_of(weight) != version:
        raise RuntimeError(
            f"a weight of shape {tuple(weight.shape)}, which is needed for gradient computation, "
            "has been modified by an inplace operation. Call backward() before step()."
        )
    return *ctx.saved_tensors, weight
