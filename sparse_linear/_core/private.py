"""The private PyTorch names that the core needs. A leaf keeps its own beside the code.

Each comment says what PyTorch lacks. All of it is still lacking in 2.13, so a name ends when the
oldest supported version has the public form that its comment asks for.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


class Function(torch.autograd.Function):
    """An autograd Function with one result, whose `apply` has a type."""

    if TYPE_CHECKING:

        @classmethod
        def apply(cls, *arguments: Any) -> Tensor: ...


def direct_apply(function: Any) -> Callable[..., Tensor]:
    """A Function's `apply`, without the Python that PyTorch runs around both passes.

    The Function has no `vjp`. The caller knows that no torch.func transform is active, and that no
    tensor is a dead wrapper. From 2.14 on, only the backward pass gains.
    """
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


# A way to get the tensor inside a wrapper that has outlived its torch.func transform.
unwrap_dead_wrappers = torch._functorch.utils.unwrap_dead_wrappers

# Quick tests: whether any argument requires a gradient, and whether any autocast is on, though
# that one overlooks some devices other than the CPU.
any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
is_any_autocast_enabled = torch._C._is_any_autocast_enabled

# What the public function calls, and a test for a running profiler.
increment_version: Callable[[list[Tensor]], None] = torch._C._increment_version
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled

# A way to turn off a subclass's overrides, and to make a subclass around a sparse tensor or none.
subclasses_ignored = torch._C.DisableTorchFunctionSubclass
overrides_ignored = torch._C.DisableTorchFunction
dispatch_ignored = torch._C._DisableTorchDispatch
no_torch_function: Any = torch._C._disabled_torch_function_impl
with_class = Tensor._make_subclass
wrapper_subclass = Tensor._make_wrapper_subclass

# A way to make taking a tensor's pointer raise, and a count of a storage's users. That has one for
# each tensor or NumPy array on it, and one for its own Python object.
refuse_raw_access = torch._C._set_throw_on_mutable_data_ptr
storage_users = torch._C._storage_Use_Count

# A way to allocate a CPU tensor that skips the dispatcher, as compiled code does.
empty_strided_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

# The parts of a COO tensor that is not coalesced. The values are detached.
coo_indices, coo_values = Tensor._indices, Tensor._values

# A test for autograd's zeros that have no memory, and for its batches under `is_grads_batched`.
is_zero_tensor = Tensor._is_zerotensor
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor

# A way to learn whose forward pass is in progress.
running_data_parallel: Callable[[], Any] = DistributedDataParallel._get_active_ddp_module

# A number for the backward pass in progress. It is -1 outside one.
backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id

# A test for any tracer or transform. Dynamo can trace the first.
is_jit_tracing: Callable[[], bool] = torch.jit._trace.is_tracing
is_jit_recording: Callable[[], bool] = torch._C._is_tracing  # what that calls
is_functorch_active = torch._C._are_functorch_transforms_active
count_dispatch_modes = torch._C._len_torch_dispatch_stack
has_function_mode = torch._C._is_torch_function_mode_enabled

# A form of torch.compiler.disable that does not import the whole compiler as it is applied.
not_compiled = torch._compile._disable_dynamo


def never_entered_by_compiler(function: _Callable) -> _Callable:
    """As `not_compiled`, at no cost to the call, for a function that only eager code calls."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


_CONFUSES_EXPORT_AND_COMPILE = torch.__version__ < "2.13"


def is_exporting() -> bool:
    """Ends with 2.13. In 2.11, the public function is also true under torch.compile."""
    if _CONFUSES_EXPORT_AND_COMPILE:
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()


def is_under_func() -> bool:
    """Whether torch.func or forward AD needs to see every operation. Dynamo can trace this."""
    return is_functorch_active() or forward_ad._current_level >= 0


def is_tracing_by_mode() -> bool:
    """Whether make_fx, or a mode that fakes or functionalizes, needs to see every operation."""
    if not (count_dispatch_modes() or has_function_mode()):
        return False
    keys = torch._C._TorchDispatchModeKey
    return torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY) is not None or any(
        torch._C._get_dispatch_mode(key) is not None
        for key in (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)
    )


def is_tracing() -> bool:
    """By torch.jit.trace or by a mode. Neither sees what native code does."""
    return is_jit_tracing() or is_tracing_by_mode()


def is_transforming() -> bool:
    return is_under_func() or is_tracing()


@contextmanager
def outside_transforms() -> Iterator[None]:
    """A way to hide work on real tensors from torch.func, and from modes that trace or fake it."""
    with torch._C._DisableFuncTorch(), overrides_ignored(), dispatch_ignored():
        yield


def version_of(tensor: Tensor) -> int | None:
    """A count of the changes in place. An inference tensor keeps none."""
    with subclasses_ignored():
        return None if tensor.is_inference() else tensor._version


def has_native_owner(leaf: Tensor) -> bool:
    """Whether C++ code holds this very tensor, other than to accumulate its gradient."""
    if not leaf.requires_grad:
        return bool(leaf._use_count() > 1)  # type: ignore[attr-defined]
    with torch.inference_mode(False):
        accumulator = torch.autograd.graph.get_gradient_edge(leaf)  # so that there is exactly one
    return accumulator is not None and bool(leaf._use_count() > 2)  # type: ignore[attr-defined]
