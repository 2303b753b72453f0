"""PyTorch's gradient clipping, for gradients that may be sparse."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from sparse_linear._backends.arguments import PaddedRows, Rows
from sparse_linear._batch.validation import refuse_tracing
from sparse_linear._compat import coo_indices, coo_values, is_dtensor
from sparse_linear._training import guard, views
from sparse_linear._training.own_gradients import as_gradient
from sparse_linear._training.row_gradient import rows_of
from sparse_linear._training.shards import group_of, local_of, part_sizes, sharded_dim


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Clips the total norm of dense and sparse gradients in place, and returns what it was.

    It takes the arguments of `torch.nn.utils.clip_grad_norm_`, and gives what that would if every
    gradient were dense. Sparse gradients stay sparse.

    Example:
        >>> layer = sl.SparseLinear(1000, 4, bias=False, sparse_grad=True)
        >>> layer(sl.one_hot([3], 1000)).sum().backward()
        >>> sl.optim.clip_grad_norm_(layer.parameters(), max_norm=1.0)
        tensor(2.)
    """
    gradients = _gradients(parameters)
    terms = [term for gradient in gradients for term in gradient.terms_of_norm(norm_type)]
    norm = torch.nn.utils.get_total_norm(terms, norm_type, error_if_nonfinite, foreach)
    scale = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.change(torch.mul, scale.to(gradient.values.device))
    return norm


@torch.no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamps each element of dense and sparse gradients in place.

    It takes the arguments of `torch.nn.utils.clip_grad_value_`, and gives what that would if every
    gradient were dense. `foreach` is ignored.

    Example:
        >>> layer = sl.SparseLinear(1000, 2, sparse_grad=True)
        >>> layer(sl.one_hot([3], 1000)).sum().backward()
        >>> sl.optim.clip_grad_value_(layer.parameters(), clip_value=0.25)
        >>> layer.weight.grad.to_dense()[3]
        tensor([0.2500, 0.2500])
    """
    if not clip_value >= 0:
        raise ValueError(f"clip_value must not be negative, but is {clip_value}")
    for gradient in _gradients(parameters):
        gradient.change(torch.clamp, -float(clip_value), float(clip_value))


class _Gradient:
    """The stored values of a parameter's gradient, with repeated rows added up."""

    def __init__(self, parameter: Tensor, is_by_parts: bool) -> None:
        gradient: Any = parameter.grad
        self.shard = gradient if is_by_parts and sharded_dim(gradient) is not None else None
        gradient = gradient if self.shard is None else local_of(gradient)
        self.parameter, self.gradient, self.values = parameter, gradient, gradient
        self.rows: Rows | None = None
        if gradient.is_sparse:
            refuse_tracing("clipping a sparse gradient")
            self.rows = rows_of(gradient)
            self.values = self.rows.values.view(len(self.rows.values), *gradient.shape[1:])
        self.has_gaps = self.values.shape != gradient.shape

    def terms_of_norm(self, norm_type: float) -> list[Tensor]:
        terms = [self.values] if self.values.numel() > 0 else []
        terms += [self.values.new_zeros(1)] if self.has_gaps else []
        if self.shard is None:
            return terms
        group, dim = group_of(self.shard), sharded_dim(self.shard)
        own = torch.nn.utils.get_total_norm(terms, norm_type).to(self.values.real)
        of_ranks = own.new_empty(group.size())
        torch.distributed.all_gather(list(of_ranks.split(1)), own[None], group)
        holders = sum(size > 0 for size in part_sizes(self.shard.shape[dim], group.size()))
        return [of_ranks[:holders]] if self.shard.numel() > 0 else []

    def change(self, operation: Callable[..., Tensor], *arguments: object) -> None:
        """A gradient that a graph writes keeps its memory, where the next replay will write."""
        if self.rows is None:
            operation(self.values, *arguments, out=self.values)
            return
        # Not in place if it can be helped: the gradients of two embeddings may share their values.
        out = self.values.data if isinstance(self.rows, PaddedRows) else None
        rows = self.rows._replace(values=operation(self.values, *arguments, out=out))
        is_replayed = views.was_captured(guard.plain_of(self.parameter))
        if self.shard is not None:
            self.shard.local = as_gradient(rows, self.gradient.shape)
        elif out is None and is_replayed and self.gradient.sparse_dim() == 1:
            _overwrite(self.gradient, rows)
        else:
            self.parameter.grad = as_gradient(rows, self.parameter.shape)


def _overwrite(gradient: Tensor, rows: Rows) -> None:
    """The first entry of each row takes the row's values, and its repeats become padding."""
    ids, order = coo_indices(gradient)[0].sort(stable=True)
    firsts = order[torch.searchsorted(ids, rows.row_ids[0])]
    coo_values(gradient).data.fill_(-0.0).index_copy_(0, firsts, rows.values)


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[_Gradient]:
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    trained = [parameter for parameter in parameters if parameter.grad is not None]
    # PyTorch takes DTensors by themselves, as under FSDP2, but not beside other tensors.
    is_by_parts = not all(is_dtensor(parameter.grad) for parameter in trained)
    return [_Gradient(parameter, is_by_parts) for parameter in trained]
