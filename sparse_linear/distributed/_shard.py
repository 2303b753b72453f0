"""Divides a layer's weight among the ranks."""

import itertools
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from sparse_linear._core.kernels import on_huge_pages
from sparse_linear._core.slots import slots
from sparse_linear._layers.convert import retire
from sparse_linear._layers.embedding import Embedding, EmbeddingBag
from sparse_linear._layers.linear import SparseLinear
from sparse_linear.distributed._dtensor import local_of, part_sizes
from sparse_linear.distributed._exchange import gathered
from sparse_linear.distributed._private import as_parameter, dtensor_around, is_dtensor
from sparse_linear.distributed._product import Call

Layer = TypeVar("Layer", bound=SparseLinear | Embedding | EmbeddingBag)

_layer_numbers = itertools.count()


def shard(layer: Layer, mesh: DeviceMesh, dim: int = 0) -> Layer:
    """Divides a layer's weight among the ranks of a mesh, in place, and returns the layer.

    Every rank calls this, before it makes an optimizer or wraps the model. `layer.weight` becomes
    a DTensor with the first rank's values, or with new ones if the layer is on the meta device.
    Each rank then passes its own batch and gets its own outputs, and the weight's gradient is the
    mean over the ranks. `sl.distributed.DistributedDataParallel` looks after the bias.

    Args:
        layer: a SparseLinear, or an Embedding or EmbeddingBag of this package.
        mesh: a DeviceMesh with one dimension.
        dim: 0 gives each rank a range of the features, and 1 gives it a slice of the outputs.

    Example:
        This has one rank. Under torchrun, give `init_process_group` only the back end.

        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.FileStore("store", 1), rank=0, world_size=1)
        >>> mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        >>> layer = sl.SparseLinear(100_000, 16, device="meta")
        >>> sl.distributed.shard(layer, mesh).weight.placements
        (Shard(dim=0),)
        >>> dist.destroy_process_group()
    """
    from torch.distributed.tensor import Shard, distribute_tensor

    _check_arguments(layer, mesh, dim)
    weight, group, dim = layer.weight, mesh.get_group(), dim % 2
    number = _agree(layer, dim, group)
    shape = list(weight.shape)
    shape[dim] = part_sizes(shape[dim], group.size())[group.rank()]
    part = on_huge_pages(torch.empty(shape, dtype=weight.dtype, device=mesh.device_type))
    if not weight.is_meta:
        part.copy_(local_of(distribute_tensor(weight.detach(), mesh, [Shard(dim)])))

    sharded = dtensor_around(part, mesh, (Shard(dim),), weight.shape)
    parameter = as_parameter(sharded.requires_grad_(weight.requires_grad))
    layer.weight = None  # type: ignore[assignment]  # so that only the rest is moved
    (layer.to_empty if weight.is_meta else layer.to)(device=part.device)
    layer.weight, layer._last_call = parameter, Call(number, 0)
    if weight.is_meta:
        layer.reset_parameters()
    if (bias := getattr(layer, "bias", None)) is not None:
        dist.broadcast(bias.detach(), group=group, group_src=0)
    retire(
        weight,
        "sl.distributed.shard has replaced this weight, so training the old one would do nothing. "
        "Shard a layer that is not tied to another, and then make the optimizer.",
    )
    return layer


def _check_arguments(layer: object, mesh: DeviceMesh, dim: int) -> None:
    if not isinstance(layer, SparseLinear | Embedding | EmbeddingBag):
        raise TypeError(
            f"only a SparseLinear or a table of this package can be sharded, but got "
            f"{type(layer).__name__}. sl.convert makes them from stock layers."
        )
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"mesh must be a DeviceMesh, but is {type(mesh).__name__}. init_device_mesh makes one."
        )
    if mesh.ndim != 1:
        raise ValueError(f"the mesh must have one dimension, but has shape {tuple(mesh.shape)}")
    if type(dim) is not int or not -2 <= dim < 2:
        raise ValueError(f"dim must be 0 for features or 1 for outputs, but is {dim!r}")


def _obstacle(layer: Any) -> str | None:
    if is_dtensor(weight := layer.weight):
        return "it is sharded already"
    if "weight" not in dict(layer.named_parameters(recurse=False)):
        return "its weight is computed from other tensors"
    is_table = not isinstance(layer, SparseLinear)
    if is_table and (layer.max_norm is not None or layer.scale_grad_by_freq):
        return "it has max_norm or scale_grad_by_freq"
    if getattr(layer, "mode", None) == "max":
        return "its mode is 'max'"
    if id(weight) in slots:
        return "an optimizer has its weight. Make the optimizer afterwards"
    return None


def _agree(layer: Any, dim: int, group: dist.ProcessGroup) -> int:
    """Raises on every rank or on none. Returns a number that no other layer of these ranks has."""
    if isinstance(layer, SparseLinear):
        layer._check_marker()
    weight = layer.weight
    form = f"({layer.extra_repr()}) {weight.dtype}, {dim=}, meta={weight.is_meta}"
    number = next(_layer_numbers) << 24 | dist.get_rank()
    reports = gathered((form, _obstacle(layer), number), group)
    for rank, (their_form, obstacle, _) in enumerate(reports):
        if obstacle is not None:
            raise ValueError(f"the layer cannot be sharded, since on rank {rank} {obstacle}.")
        if their_form != form:
            raise ValueError(f"this rank shards {form}, but rank {rank} shards {their_form}")
    return int(reports[0][2])
