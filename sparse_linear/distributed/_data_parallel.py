"""Data-parallel training that exchanges only the rows which the batches touched."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import JoinHook
from torch.utils.hooks import unserializable_hook

from sparse_linear.distributed import _join
from sparse_linear.distributed._dtensor import group_of
from sparse_linear.distributed._late import LateReduction
from sparse_linear.distributed._private import (
    after_backward,
    is_in_backward,
    leaving_alone,
    on_reaching,
)
from sparse_linear.distributed._rows import sum_over_ranks


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """PyTorch's DistributedDataParallel, for the layers of this package.

    It exchanges only the factors or the touched rows of their gradients, and leaves a sharded
    weight alone.

    Args:
        module: the model. The other arguments are those of `nn.parallel.DistributedDataParallel`.

    Example:
        This has one rank. Under torchrun, give `init_process_group` only the back end.

        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.FileStore("store", 1), rank=0, world_size=1)
        >>> model = sl.distributed.DistributedDataParallel(sl.SparseLinear(100_000, 16))
        >>> optimizer = sl.optim.AdamW(model.parameters(), updates="deferred")
        >>> model(sl.one_hot([3, 7], 100_000)).sum().backward()
        >>> optimizer.step()
        >>> dist.destroy_process_group()
    """

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        if sharded := _ask(module, "_sharded_weights"):
            kwargs.pop("static_graph", None)  # it would send during the backward pass
        with leaving_alone(module, sharded):
            super().__init__(module, *args, **kwargs)
        self._install_hook()

    def __getstate__(self) -> Any:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        made_again = ("_comm_hooks", "_mean", "_late", "sharded_weights")
        return {name: value for name, value in state.items() if name not in made_again}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_comm_hooks": []})  # type: ignore[no-untyped-call]
        self._install_hook()

    def sparse_parameters(self) -> set[Tensor]:
        """The module's weights of which a batch touches only some rows."""
        return _ask(self.module, "_row_sparse_parameters")

    def _build_params_for_reducer(self) -> tuple[list[Tensor], list[bool]]:
        """Tells the reducer of more sparse gradients than nn.Embedding's, until a module can.

        PyTorch's constructor calls this before it sends anything, so sharding is checked here too.
        """
        sharded = _ask(self.module, "_sharded_weights")
        ranks = dist.get_process_group_ranks(self.process_group)
        for weight in sharded:
            if sorted(theirs := dist.get_process_group_ranks(group_of(weight))) != sorted(ranks):
                raise ValueError(
                    f"a weight is sharded over ranks {theirs}, but the model is replicated over "
                    f"{ranks}, so its copies would drift apart. Shard it over the same ranks."
                )
        if sharded:  # as LateReduction needs
            self.find_unused_parameters, self.static_graph = True, False
        parameters, are_sparse = super()._build_params_for_reducer()  # type: ignore[no-untyped-call]
        ours = self.sparse_parameters()
        return parameters, [
            is_sparse or p in ours for p, is_sparse in zip(parameters, are_sparse, strict=True)
        ]

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """As in PyTorch, for the dense gradients alone."""
        takes_steps = getattr(hook, "__module__", "").endswith(("zero_hook", "overlap_hooks"))
        if takes_steps and self._mean.weights:
            raise ValueError(
                "this hook takes the optimizer's step, and would leave out the weights with sparse "
                "gradients. Call step() after the backward pass, without overlap_with_ddp."
            )
        self._mean.dense_hook, self._mean.dense_state = hook, state

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Calls the module with `inputs` and `kwargs`, as PyTorch's class does."""
        self._mean.put_all_back()  # if a backward pass has raised
        if self._late and self.require_backward_grad_sync and torch.is_grad_enabled():
            with self.no_sync():
                out = super().forward(*inputs, **kwargs)  # type: ignore[no-untyped-call]
            self.require_forward_param_sync = True  # no_sync would stop the buffers' broadcast
            self._late.expect_backward(out)
            return out
        out = super().forward(*inputs, **kwargs)  # type: ignore[no-untyped-call]
        if (self.find_unused_parameters or self.static_graph) and self.require_backward_grad_sync:
            on_reaching(out, self._mean.stand_in_for_all)
        return out

    def join_hook(self, **kwargs: Any) -> JoinHook:
        if _ask(self.module, "_sharded_weights"):
            raise ValueError(
                "Join cannot be used with a sharded layer, which needs every rank in every step. "
                "Let a rank that has run out of data pass batches with no rows."
            )
        self._mean.counts_joined_ranks = kwargs.get("divide_by_initial_world_size", True)
        return _join.Hook(super().join_hook(**kwargs), self)  # type: ignore[no-untyped-call]

    def _install_hook(self) -> None:
        self.sharded_weights = _ask(self.module, "_sharded_weights")
        weights = [weight for weight in self.sparse_parameters() if weight.requires_grad]
        as_coo = _ask(self.module, "_weights_with_sparse_gradients")
        self._mean = mean = _Mean(self.process_group, weights, as_coo)
        super().register_comm_hook(None, lambda _, bucket: mean.of(bucket))
        for weight in weights:
            self._attach(weight.register_hook, lambda _, w=weight: mean.put_back(w))
            self._attach(weight.register_post_accumulate_grad_hook, lambda w: mean.after_adding(w))
        self._late = None
        if self.sharded_weights:
            self._late = late = LateReduction(self.reducer, mean.stand_in_for_all)
            for p in (p for p in self.module.parameters() if p.requires_grad):
                self._attach(p.register_post_accumulate_grad_hook, lambda _: late.note_gradient())

    def _attach(self, register: Callable[..., Any], hook: Callable[..., None]) -> None:
        """A parameter's hook is not pickled, and goes when the wrapper does."""
        weakref.finalize(self, register(unserializable_hook(hook)).remove)


def _ask(model: nn.Module, method: str) -> set[Tensor]:
    return {weight for module in model.modules() for weight in getattr(module, method, list)()}


class _Mean:
    """Averages each of the reducer's buckets. It must not hold the wrapper, which holds it.

    The reducer wants a COO gradient, even for an unused weight. So while it looks, each weight's
    own is set aside for an empty one.
    """

    def __init__(self, group: Any, weights: list[Tensor], as_coo: set[Tensor]) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        self._group, self.weights, self._as_coo = group, weights, as_coo
        self.optimizers: list[weakref.ref[torch.optim.Optimizer]] = []  # those that Join found
        self.has_run = False
        self.dense_hook: Callable[..., Any] = allreduce_hook
        self.dense_state: object = group
        self.counts_joined_ranks = True
        self._set_aside: dict[Tensor, Tensor | None] = {}  # each weight's own gradient
        self._awaits_the_end = False

    def _stand_in(self, weight: Tensor) -> None:
        if weight not in self._set_aside:
            self._set_aside[weight] = weight.grad
            weight.grad = weight.new_empty(weight.shape, layout=torch.sparse_coo)

    def put_back(self, weight: Tensor) -> None:
        if weight in self._set_aside:
            weight.grad = self._set_aside.pop(weight)

    def after_adding(self, weight: Tensor) -> None:
        self._stand_in(weight)
        if not self._awaits_the_end:
            after_backward(lambda: self.put_back(weight))

    def stand_in_for_all(self) -> None:
        for weight in self.weights:
            self._stand_in(weight)
        self._awaits_the_end = True
        after_backward(lambda: after_backward(self.put_all_back))  # after the reducer's own

    def put_all_back(self) -> None:
        self._awaits_the_end = False
        for weight in list(self._set_aside):
            self.put_back(weight)

    def of(self, bucket: Any) -> Any:
        buffer, ranks = bucket.buffer(), dist.get_world_size(self._group)
        if bucket.index() == 0 and self.optimizers:
            _join.compare_options(self.optimizers, self._group, buffer.device)
        count = ranks if self.counts_joined_ranks else self._count_active_ranks(buffer.device)
        if not buffer.is_sparse:
            if count != ranks:
                buffer.mul_(ranks / count)
            return self.dense_hook(self.dense_state, bucket)
        (parameter,), self.has_run = bucket.parameters(), True
        done: torch.futures.Future[Tensor] = torch.futures.Future(
            devices=None if parameter.is_cpu else [parameter.device]
        )
        is_active = is_in_backward()  # a rank that has joined is not
        gradient = self._set_aside.get(parameter, parameter.grad) if is_active else None
        as_coo = parameter in self._as_coo
        mean = sum_over_ranks(gradient, parameter, self._group, 1 / count, as_coo)
        if parameter in self._set_aside:
            self._set_aside[parameter] = mean
        elif is_active:
            parameter.grad = mean
        done.set_result(buffer)
        return done

    def _count_active_ranks(self, device: torch.device) -> int:
        count = torch.tensor(int(is_in_backward()), device=device)  # one that has joined is not
        dist.all_reduce(count, group=self._group)
        return int(count)
