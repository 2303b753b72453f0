"""Every use of a PyTorch name that starts with an underscore and has no public equivalent."""

import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import GetAttrKey, register_pytree_node
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = ["GetAttrKey", "default_collate_fn_map", "register_pytree_node"]  # only passed on

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


class Function(torch.autograd.Function):
    """An autograd Function with one result, whose `apply` has a type."""

    if TYPE_CHECKING:

        @classmethod
        def apply(cls, *arguments: Any) -> Tensor: ...


is_any_autocast_enabled = torch._C._is_any_autocast_enabled

# What torch.optim's functions call, after Python that takes longer than a small update.
fused_adagrad, fused_adam, fused_adamw = (
    torch._fused_adagrad_,
    torch._fused_adam_,
    torch._fused_adamw_,
)

outside_transforms = torch._C._DisableFuncTorch

_is_functorch_active = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing


# As torch.compiler.disable, which imports the whole compiler as soon as it is applied.
not_compiled = torch._compile._disable_dynamo


def never_entered_by_compiler(function: _Callable) -> _Callable:
    """Keeps Dynamo out of a function that uncompiled code calls, at no cost to the call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def sizes_not_specialized() -> AbstractContextManager[Any]:
    """Keeps export from taking an example's size of 0 or 1 to be fixed."""
    config = importlib.import_module("torch.fx.experimental._config")
    return config.patch(backed_size_oblivious=True)  # type: ignore[no-any-return]


def is_exporting() -> bool:
    """In PyTorch 2.11, `torch.compiler.is_exporting()` is also true under torch.compile."""
    return torch.compiler._is_exporting_flag


def is_under_func() -> bool:
    """Whether torch.func or forward AD needs to see every operation. Dynamo can trace this."""
    return _is_functorch_active() or forward_ad._current_level >= 0


def is_transforming() -> bool:
    """As `is_under_func`, or under torch.jit.trace."""
    return _is_functorch_active() or forward_ad._current_level >= 0 or _is_jit_tracing()


def quiet_unless_observed(step: Callable[..., Any], own_hook: object) -> Callable[..., Any]:
    """Spares an optimizer's `step` PyTorch's wrapper when no hook or profiler would see it.

    `own_hook` is a global hook that does not count, because `step` calls it itself.
    """
    observed = torch.optim.Optimizer.profile_hook_step(step)
    uncompiled = not_compiled(observed)

    @functools.wraps(step)
    def choose(optimizer: torch.optim.Optimizer, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            return uncompiled(optimizer, *arguments, **options)
        is_observed = (
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_post_hooks
            or any(hook is not own_hook for hook in _global_optimizer_pre_hooks.values())
            or torch._C._autograd._profiler_enabled()
        )
        return (observed if is_observed else step)(optimizer, *arguments, **options)

    choose.hooked = True  # type: ignore[attr-defined]  # tells PyTorch not to wrap it
    return choose


def current_stream_handle(index: int) -> int:
    """`torch.cuda.current_stream(index).cuda_stream`, without building the Stream."""
    return torch._C._cuda_getCurrentRawStream(index)


def is_zero_tensor(x: Tensor) -> bool:
    """Whether this is one of autograd's tensors of zeros with no memory behind them."""
    return x._is_zerotensor()


def coo_indices(x: Tensor) -> Tensor:
    """The stored indices, whether or not the tensor is coalesced."""
    return x._indices()


def coo_values(x: Tensor) -> Tensor:
    """The stored values, detached, whether or not the tensor is coalesced."""
    return x._values()


def running_data_parallel() -> DistributedDataParallel | None:
    """The wrapper whose forward is in progress."""
    return DistributedDataParallel._active_ddp_module


class DataParallelWithSparse(DistributedDataParallel):
    """Tells the reducer of more sparse gradients than nn.Embedding's, which are all it expects."""

    def sparse_parameters(self) -> set[Tensor]:
        raise NotImplementedError

    def _build_params_for_reducer(self) -> tuple[list[Tensor], list[bool]]:
        parameters, are_sparse = super()._build_params_for_reducer()  # type: ignore[no-untyped-call]
        ours = self.sparse_parameters()
        return parameters, [
            is_sparse or p in ours for p, is_sparse in zip(parameters, are_sparse, strict=True)
        ]
