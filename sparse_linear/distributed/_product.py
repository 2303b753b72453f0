"""`x @ weight + bias` where each rank has its own `x` and a part of the weight.

Entries travel to the weight, and outputs travel back. The backward pass takes the same ways.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.conversion import Input, as_batch
from sparse_linear._core import streams
from sparse_linear._core.arguments import Csr
from sparse_linear._core.coordinates import every_entry, offsets_of_lengths
from sparse_linear._core.kernels import kernels_for
from sparse_linear._core.private import (
    Function,
    is_transforming,
    not_compiled,
    running_data_parallel,
    version_of,
)
from sparse_linear._core.slots import current_rows, memory_of, slot_of
from sparse_linear._core.validation import check_extent, check_real, check_structure
from sparse_linear._ops import autograd
from sparse_linear._ops.checks import autocast_type, check_input
from sparse_linear.distributed._dtensor import (
    gradient_for,
    group_of,
    local_of,
    part_sizes,
    sharded_dim,
)
from sparse_linear.distributed._exchange import Exchange, Phase
from sparse_linear.distributed._parcels import ByFeatures, ByOutputs, Parcels


class Call(NamedTuple):
    """The last call of a sharded layer, which hands its work to this."""

    layer: int  # it is the same on every rank
    number: int

    @not_compiled
    def make_next(self, layer: Any, x: Input, is_lookup: bool = False) -> Tensor:
        if (wrapper := running_data_parallel()) is not None:
            if not hasattr(wrapper, "sharded_weights"):
                raise TypeError(
                    "PyTorch's DistributedDataParallel would mix the parts of this sharded layer. "
                    "Use sl.distributed.DistributedDataParallel."
                )
            if layer.weight not in wrapper.sharded_weights:
                raise ValueError("this layer was sharded after it was wrapped. Wrap it afterwards.")
        layer._last_call = call = self._replace(number=self.number + 1)
        if is_lookup:  # which autocast leaves alone
            return product(None, x, layer.weight, layer._wants_coo(), call)
        out = product(layer.bias, x, layer.weight, layer.sparse_grad, call)
        return out.to(autocast_type(layer.weight) or out.dtype)

    @staticmethod
    def initialize(weight: Tensor, draw: Callable[..., None], zero_row: int | None = None) -> None:
        """Ranks with one seed must not draw the same part."""
        seed = int(torch.randint(2**62, (), device="cpu")) + group_of(weight).rank()
        random = torch.Generator(weight.device).manual_seed(seed)
        draw(part := local_of(weight), random)
        if zero_row is not None:
            sizes = part_sizes(len(weight), group_of(weight).size())
            first = 0 if sharded_dim(weight) else sum(sizes[: group_of(weight).rank()])
            if 0 <= zero_row - first < len(part):
                nn.init.zeros_(part[zero_row - first])


def product(bias: Tensor | None, x: Input, weight: Tensor, sparse_grad: bool, call: Call) -> Tensor:
    if (dim := sharded_dim(weight)) is None or not weight.is_leaf:
        raise TypeError(
            "the weight of a sharded layer must be the DTensor parameter that sl.distributed.shard "
            "made, and cannot be replaced, computed or sharded again"
        )
    if is_transforming() or streams.is_capturing():
        raise RuntimeError(
            "a sharded layer waits for other ranks, so it cannot be traced, transformed or "
            "captured. Load its checkpoint into a layer that is not sharded."
        )
    exchange = Exchange(weight, call)
    try:
        batch = _checked(x, weight)
        parcels = (ByOutputs if dim else ByFeatures)(batch, weight.shape[1], exchange.ranks)
    except Exception:
        exchange.refuse()
        raise
    phase = Phase.TRAINING if autograd.needs_graph(batch.values, weight) else Phase.INFERENCE
    exchange.begin(parcels, phase, autograd.needs_graph(batch.values))
    form = autograd.form_for(weight, slot_of(weight), sparse_grad)
    out = _Product.apply(batch.values, weight, parcels, exchange, form)
    out = (out if bias is None else out + bias).view(*batch.shape[:-1], weight.shape[1])
    return out.to(weight.dtype)


def _checked(x: Input, weight: Tensor) -> SparseBatch:
    if isinstance(x, Tensor) and x.layout == torch.strided and x.requires_grad:
        check_real(x)
        check_input(x.shape, x, weight)
        check_extent(x.numel(), "stored entries")
        x = trusted_batch(*every_entry(x), x.shape)  # its zeros need gradients too
    batch = as_batch(x)._without_spare_room()
    if not isinstance(x, SparseBatch | Tensor):
        batch = batch.to(weight.device)
    check_input(batch.shape, batch.values, weight)
    check_structure(batch.offsets, batch.indices, batch.shape[-1])  # it may have been altered
    return batch.to(weight.dtype)


def _in_float32_or_wider(x: Csr, part: Tensor) -> tuple[Csr, Tensor]:
    """The ranks' answers are added up, so they must not be rounded to a half type first."""
    if part.element_size() > 2:
        return x, part
    columns, places = x.indices.unique(return_inverse=True)
    rows = part.index_select(0, columns).float()
    return Csr(x.offsets, places, x.values.float(), (x.shape[0], len(columns))), rows


class _Product(Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        weight: Tensor,
        parcels: Parcels,
        exchange: Exchange,
        form: autograd.Form,
    ) -> Tensor:
        part = local_of(weight)
        offsets = offsets_of_lengths(exchange.send(parcels.lengths, exchange.rows))
        indices = exchange.send(parcels.indices, exchange.entries)
        values = exchange.send(parcels.values_to_send(values), exchange.entries)
        x = Csr(offsets, indices, values, (len(offsets) - 1, memory_of(part).shape[0]))
        ctx.save_for_backward(offsets, indices, values)
        ctx.kept = (weight, version_of(weight)) if exchange.has_values_gradient else None
        ctx.weight, ctx.form = weight, form
        ctx.parcels, ctx.exchange = parcels, exchange
        x, wide = _in_float32_or_wider(x, current_rows(part, indices))
        answers = kernels_for(wide).forward(x, wide, None, 1.0, 0.0)
        return parcels.output_from(exchange.send_back(answers.flatten(), exchange.outputs))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a sharded layer has no second derivative, so omit create_graph")
        weight, parcels, exchange = ctx.weight, ctx.parcels, ctx.exchange
        offsets, indices, values, *_ = autograd.saved(ctx)  # this checks the weight's version
        part, rows = local_of(weight), len(offsets) - 1
        features, width = memory_of(part).shape
        x = Csr(offsets, indices, values, (rows, features))
        upstream = parcels.upstream_to_send(autograd.materialized(upstream).to(values.dtype))
        exchange.agree(Phase.BACKWARD, [])
        upstream = exchange.send(upstream, exchange.outputs).view(rows, width)
        of_values = of_weight = None
        if exchange.has_values_gradient:  # on any rank
            wide_x, wide = _in_float32_or_wider(x, current_rows(part, indices))
            answers = kernels_for(wide).values_gradient(wide_x, upstream.to(wide.dtype), wide, 1.0)
            of_values = parcels.values_gradient_from(exchange.send_back(answers, exchange.entries))
        if ctx.needs_input_grad[1]:
            scale = 1 / exchange.ranks
            if ctx.form == "factored":
                upstream, scale = upstream * scale, 1.0
            local = autograd.weight_gradient(x, upstream, (scale, ctx.form), None)
            of_weight = gradient_for(weight, local.detach())
        return of_values if ctx.needs_input_grad[0] else None, of_weight, None, None, None
