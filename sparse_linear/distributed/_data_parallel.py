"""Data-parallel training that exchanges only the rows which the batches touched."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from sparse_linear import _streams
from sparse_linear._batch.coordinates import offsets_of_lengths
from sparse_linear._compat import DataParallelWithSparse
from sparse_linear._training.own_gradients import as_gradient
from sparse_linear._training.row_gradient import rows_of, sum_by_row_id
from sparse_linear._training.state import state_of


class DistributedDataParallel(DataParallelWithSparse):
    """PyTorch's DistributedDataParallel, with its arguments, for layers with `sparse_grad=True`.

    Every such layer must be used on every rank in every step. Its input may have no rows.
    """

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        super().__init__(module, *args, **kwargs)
        self._install_hook()

    def __getstate__(self) -> Any:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {
            name: value
            for name, value in state.items()
            if name not in ("_comm_hooks", "_dense_hook")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_comm_hooks": []})  # type: ignore[no-untyped-call]
        self._install_hook()

    def sparse_parameters(self) -> set[Tensor]:
        return {
            weight
            for module in self.module.modules()
            for weight in getattr(module, "_weights_with_sparse_gradients", list)()
        }

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """As in PyTorch, for the dense gradients alone."""
        self._dense_hook[:] = hook, state

    def _install_hook(self) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        group = self.process_group
        dense_hook: list[Any] = [allreduce_hook, group]
        self._dense_hook = dense_hook

        def reduce(bucket: Any) -> Any:
            if not bucket.buffer().is_sparse:
                hook, state = dense_hook
                return hook(state, bucket)
            (parameter,) = bucket.parameters()
            done: torch.futures.Future[Tensor] = torch.futures.Future(
                devices=None if parameter.is_cpu else [parameter.device]
            )
            done.set_result(_mean_over_ranks(bucket.buffer(), parameter, group))
            return done

        super().register_comm_hook(None, lambda _, bucket: reduce(bucket))
        for weight in self.sparse_parameters():
            if weight.requires_grad:
                hook = weight.register_post_accumulate_grad_hook(_make_sparse)
                weakref.finalize(self, hook.remove)


@unserializable_hook  # type: ignore[untyped-decorator]
def _make_sparse(weight: Tensor) -> None:
    """The reducer expects a sparse gradient, even from a call that used every row."""
    if (gradient := weight.grad) is not None and not gradient.is_sparse:
        weight.grad = as_gradient(rows_of(gradient), gradient.shape)


def _mean_over_ranks(gradient: Tensor, parameter: Tensor, group: Any) -> Tensor:
    """Each rank gathers all the rows and adds them in rank order, so all get the same bits."""
    if _streams.is_capturing():
        raise RuntimeError(
            "the exchange of a sparse gradient cannot be captured, since the ranks must wait for "
            "its size. Use sparse_grad=False, or do not capture the step."
        )
    (row_ids,), rows = rows_of(gradient)[:2]
    state = state_of(parameter)
    is_in_step = state is not None and state.is_in_step_with_other_ranks()
    counts, are_in_step = _all_gather(row_ids.new_tensor([len(row_ids), is_in_step]), 2, group).T
    if state is not None and not are_in_step.all():
        # One rank evaluated or saved. Drift applied at the same step rounds the same on all.
        state.interrupt("a use of it on one of the ranks")

    most = max(int(counts.max()), 1)
    is_real = (torch.arange(most, device=counts.device) < counts[:, None]).flatten()
    all_ids = _all_gather(row_ids, most, group).flatten()[is_real]
    all_rows = _all_gather(rows, most, group).flatten(0, 1)

    offsets = offsets_of_lengths(is_real)  # padding has no id
    mean = sum_by_row_id(offsets, all_ids, all_rows, len(gradient), 1 / len(counts))
    return as_gradient(mean, gradient.shape)


def _all_gather(tensor: Tensor, length: int, group: Any) -> Tensor:
    """Each rank's tensor, padded to one length as NCCL requires, along a new first dimension."""
    if len(tensor) < length:
        tensor = torch.cat([tensor, tensor.new_zeros((length - len(tensor), *tensor.shape[1:]))])
    gathered = tensor.new_empty((dist.get_world_size(group), *tensor.shape))
    dist.all_gather(list(gathered), tensor, group)
    return gathered
