"""What the backward pass keeps: the batch as the forward pass saw it, and the weight.

A deferred weight stays out of the sight of saved-tensor hooks. Activation checkpointing and
offloading read each saved tensor, which would end the deferral.
"""

from typing import Any

import torch
from torch import Tensor

from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._compat import version_of
from sparse_linear._ops.route import Route
from sparse_linear._training.shards import local_of
from sparse_linear._training.state import state_of


def snapshot(x: SparseBatch, route: Route) -> SparseBatch:
    """For a batch of borrowed arrays, which their owner may change before the backward pass."""
    if route not in (Route.NATIVE, Route.COMPILED):  # the reference keeps only what it computed
        return x
    copies = _copies_in_graph if torch.compiler.is_compiling() else _copies
    offsets, indices, values = copies(x.offsets, x.indices, x.values)
    return trusted_batch(offsets, indices, values, x.shape)


def _copies(offsets: Tensor, indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return offsets.clone(), indices.clone(), values.clone()


# The compiler would drop a plain `clone`.
_copies_in_graph = torch.library.custom_op("sparse_linear::copies", _copies, mutates_args=())
_copies_in_graph.register_fake(_copies)
_copies_in_graph.register_autograd(lambda ctx, *gradients: (None, None, gradients[2]))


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
