"""Every use of a PyTorch name that starts with an underscore and has no public equivalent."""

import enum
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import shared_cache
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import GetAttrKey, register_pytree_node, tree_map_only
from torch.utils.data._utils.collate import default_collate_fn_map

# These are only passed on.
__all__ = ["GetAttrKey", "default_collate_fn_map", "register_pytree_node", "tree_map_only"]

_Callable = TypeVar("_Callable", bound=Callable[..., Any])
_Tensor = TypeVar("_Tensor", bound=Tensor)


class Function(torch.autograd.Function):
    """An autograd Function with one result, whose `apply` has a type."""

    if TYPE_CHECKING:

        @classmethod
        def apply(cls, *arguments: Any) -> Tensor: ...


def direct_apply(function: type[Function]) -> Callable[..., Tensor]:
    """Its `apply`, without the Python that prepares for torch.func. Not for use under that."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


# Loading it again finds PyTorch's C functions. Only Windows does not search what it depends on.
NATIVE_LIBRARY = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__

is_any_autocast_enabled = torch._C._is_any_autocast_enabled

assert_in_graph = torch._assert_async

is_jit_tracing: Callable[[], bool] = torch.jit._trace.is_tracing  # Dynamo can trace this one

subclasses_ignored = torch._C.DisableTorchFunctionSubclass
overrides_ignored = torch._C.DisableTorchFunction
dispatch_ignored = torch._C._DisableTorchDispatch
no_torch_function: Any = torch._C._disabled_torch_function_impl

_is_functorch_active = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled

# As autograd passes them for `is_grads_batched=True` and `jacobian(vectorize=True)`.
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor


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


def is_tracing_by_mode() -> bool:
    """Whether make_fx, or a mode that fakes or functionalizes, needs to see every operation."""
    if not (_count_dispatch_modes() or _has_function_mode()):
        return False
    keys = torch._C._TorchDispatchModeKey
    return torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY) is not None or any(
        torch._C._get_dispatch_mode(key) is not None
        for key in (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)
    )


def is_tracing() -> bool:
    """By torch.jit.trace or by a mode. Neither sees what native code does."""
    return _is_jit_tracing() or is_tracing_by_mode()


def is_transforming() -> bool:
    if _is_functorch_active() or forward_ad._current_level >= 0 or _is_jit_tracing():
        return True
    return bool(_count_dispatch_modes() or _has_function_mode()) and is_tracing_by_mode()


def as_if_called_by_user(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls it from the line that led to `__torch_function__`, among that line's variables.

    torch.jit.trace records both, runs again on plain tensors, and fails if anything differs.
    """
    frame: Any = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    user = frame.f_back or frame
    call = compile("__call()", user.f_code.co_filename, "eval")
    names = {"__call": functools.partial(function, *args, **kwargs)}
    return eval(call.replace(co_firstlineno=user.f_lineno), names, user.f_locals)


@contextmanager
def outside_transforms() -> Iterator[None]:
    """Hides work on real tensors from torch.func, and from modes that trace or fake it."""
    with torch._C._DisableFuncTorch(), overrides_ignored(), dispatch_ignored():
        yield


backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id


def is_in_backward() -> bool:
    return backward_pass_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it when the backward pass in progress has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_inspected_by_compiler() -> bool:
    """Whether this thread is within Dynamo, which looks at real tensors to make fake ones."""
    return torch._guards.CompileContext.try_get() is not None


class Caller(enum.Enum):
    PARAMETER = enum.auto()
    STATE_DICT = enum.auto()
    PYTREE = enum.auto()
    JIT_TRACE = enum.auto()
    COLLECTIVE = enum.auto()


_CALLERS: dict[object, Caller] = {
    ("torch.nn.parameter", "__new__"): Caller.PARAMETER,
    ("torch.nn.modules.module", "_save_to_state_dict"): Caller.STATE_DICT,
    "torch.utils._pytree": Caller.PYTREE,
    "torch.jit._trace": Caller.JIT_TRACE,
    "torch.distributed.distributed_c10d": Caller.COLLECTIVE,
    ("torch._utils", "_handle_complex"): Caller.COLLECTIVE,  # for nn.DataParallel
}


def caller() -> Caller | None:
    """Which part of PyTorch called the function that asks."""
    frame = sys._getframe(2)
    module = frame.f_globals.get("__name__")
    return _CALLERS.get(module) or _CALLERS.get((module, frame.f_code.co_name))


def calls_from(package: str) -> Iterator[FrameType]:
    """That package's calls in progress, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if f"{frame.f_globals.get('__name__')}.".startswith(f"{package}."):
            yield frame
        frame = frame.f_back


def is_step_for_a_checkpoint() -> bool:
    """Whether torch.distributed.checkpoint takes this step, only to see the state's form."""
    calls = calls_from("torch.distributed.checkpoint.state_dict")
    return any(frame.f_code.co_name == "_init_optim_state" for frame in calls)


def storage_users(storage: torch.UntypedStorage) -> int:
    """One for each tensor or NumPy array on it, and one for this Python object."""
    return torch._C._storage_Use_Count(storage._cdata)


def was_sent_to_another_process(storage: torch.UntypedStorage) -> bool:
    """`is_shared()` cannot tell, since it is true of all CUDA memory."""
    return any(sent.cdata == storage._cdata for sent in list(shared_cache.values()))


def has_native_owner(leaf: Any) -> bool:
    """Whether C++ code holds this very tensor, other than to accumulate its gradient."""
    if not leaf.requires_grad:
        return bool(leaf._use_count() > 1)
    with torch.inference_mode(False):
        accumulator = torch.autograd.graph.get_gradient_edge(leaf)  # so that there is exactly one
    return accumulator is not None and bool(leaf._use_count() > 2)


def is_allocated_by_pytorch(tensor: Tensor) -> bool:
    """Not so memory that NumPy, a buffer or a mapped file lends."""
    if tensor.untyped_storage().resizable():
        return True
    try:  # torch.load and .numpy() also fix a storage's size, but leave it PyTorch's to copy
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    tensor.data_ptr()  # takes the memory back from copy-on-write
    return True


def quiet_unless_observed(step: Callable[..., Any]) -> Callable[..., Any]:
    """Spares an optimizer's `step` PyTorch's wrapper when no hook or profiler would see it."""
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
            or len(_global_optimizer_pre_hooks) > 1  # one is ours, and is only for Muon
            or torch._C._autograd._profiler_enabled()
        )
        return (observed if is_observed else step)(optimizer, *arguments, **options)

    choose.hooked = True  # type: ignore[attr-defined]  # tells PyTorch not to wrap it
    return choose


def with_class(kind: type[Tensor], tensor: Tensor) -> Tensor:
    """A detached tensor on the same memory. Unlike `as_subclass`, it takes sparse ones."""
    return Tensor._make_subclass(kind, tensor)


def wrapper_like(kind: type[_Tensor], like: Tensor, shape: torch.Size) -> _Tensor:
    """A tensor with that one's type and device, and no memory."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # it is slow to import
    return module is not None and isinstance(tensor, module.DTensor)


def local_tensor(dtensor: Any) -> Tensor:
    """The very tensor that it holds. `to_local()` gives a view."""
    return dtensor._local_tensor  # type: ignore[no-any-return]


def dtensor_around(local: Tensor, mesh: Any, placements: Any, shape: tuple[int, ...]) -> Tensor:
    """One that holds `local` itself, where `DTensor.from_local` would hold a view."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(torch.Size(shape), torch.empty(shape, device="meta").stride(), local.dtype)
    return DTensor(local, DTensorSpec(mesh, placements, meta), requires_grad=False)


def as_parameter(dtensor: Any) -> torch.nn.Parameter:
    """`nn.Parameter` would detach it, and DTensor's cache may then give it another, equal, mesh."""
    dtensor._is_param = True
    return dtensor  # type: ignore[no-any-return]


def current_stream_handle(index: int) -> int:
    """`torch.cuda.current_stream(index).cuda_stream`, without building the Stream."""
    return torch._C._cuda_getCurrentRawStream(index)


# Whether this is one of autograd's tensors of zeros with no memory behind them.
is_zero_tensor = Tensor._is_zerotensor

# Every tensor in a model's output, as DistributedDataParallel finds them.
tensors_within = torch.nn.parallel.distributed._find_tensors

# A COO tensor's parts as they are stored, whether or not it is coalesced. The values are detached.
coo_indices, coo_values = Tensor._indices, Tensor._values


def has_hooks(module: Any) -> bool:
    """Whether any hook is registered on this module itself, or on its weight."""
    tables = [table for name, table in vars(module).items() if name.endswith("_hooks")]
    return any([*tables, module.weight._backward_hooks, module.weight._post_accumulate_grad_hooks])


def has_training_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook could change this module's weight or its gradients."""
    tables: list[Any] = [module._forward_pre_hooks, module._backward_pre_hooks]
    for parameter in module.parameters():
        tables += [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]
    return any([*tables, module._backward_hooks])


def has_output_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook could change this module's output, other than by computing a parameter."""
    known = (prune.BasePruningMethod, SpectralNorm, WeightNorm)
    before = module._forward_pre_hooks.values()
    return bool(module._forward_hooks) or not all(isinstance(hook, known) for hook in before)


def run_forward_pre_hooks(module: torch.nn.Module, *args: Any) -> None:
    """For their effects on the module. What they return is dropped."""
    for key, hook in module._forward_pre_hooks.items():
        hook(module, args, *([{}] if key in module._forward_pre_hooks_with_kwargs else []))


def saved_divisor(division: Any) -> Tensor:
    """That of a node in autograd's graph."""
    return torch.as_tensor(division._saved_other)


def version_of(tensor: Tensor) -> int | None:
    """How often it has been changed in place. An inference tensor keeps no count."""
    return None if tensor.is_inference() else tensor._version


def running_data_parallel() -> DistributedDataParallel | None:
    """The wrapper whose forward is in progress."""
    return DistributedDataParallel._active_ddp_module


class DataParallelWithSparse(DistributedDataParallel):
    """Tells the reducer of more sparse gradients than nn.Embedding's, which are all it expects."""

    def sparse_parameters(self) -> set[Tensor]:
        raise NotImplementedError

    def _before_reducer(self) -> None:
        """The arguments have been read, and nothing has been sent."""
        raise NotImplementedError

    @staticmethod
    @contextmanager
    def _leaving_alone(module: torch.nn.Module, parameters: set[Tensor]) -> Iterator[None]:
        """For the constructor, which then neither broadcasts nor averages these."""
        key, attributes = "_ddp_params_and_buffers_to_ignore", vars(module)
        before = {key: attributes[key]} if key in attributes else {}
        names = [name for name, parameter in module.named_parameters() if parameter in parameters]
        # The reducer puts a dot before the names of the outermost module's own parameters.
        attributes[key] = [*getattr(module, key, ()), *names, *(f".{name}" for name in names)]
        try:
            yield
        finally:
            del attributes[key]
            attributes.update(before)

    def _use_a_group_of_its_own(self) -> None:
        group, dist = self.process_group, torch.distributed
        self.process_group = dist.new_group(
            dist.get_process_group_ranks(group),
            group._get_backend(self.device).options._timeout,
            dist.get_backend(group),
            use_local_synchronization=True,
        )

    def _build_params_for_reducer(self) -> tuple[list[Tensor], list[bool]]:
        self._before_reducer()
        parameters, are_sparse = super()._build_params_for_reducer()  # type: ignore[no-untyped-call]
        ours = self.sparse_parameters()
        return parameters, [
            is_sparse or p in ours for p, is_sparse in zip(parameters, are_sparse, strict=True)
        ]


def back_out_of_dim_0(module: torch.nn.Module) -> bool:
    """Whether weight_norm or pruning is being applied to a matrix of the module with `dim=0`.

    If so, it undoes what they have begun. Neither shows its `dim` to the module in time.
    """
    for frame in calls_from("torch.nn.utils"):
        found = frame.f_locals
        if found.get("module") is not module:
            continue
        if isinstance(tool := found.get("parametrization"), parametrizations._WeightNorm):
            return tool.dim == 0 and found["original"].dim() == 2
        if isinstance(tool := found.get("fn"), WeightNorm):
            if is_refused := tool.dim == 0 and found["weight"].dim() == 2:
                module._parameters = {tool.name: found["weight"], **module._parameters}
            return is_refused
        if isinstance(tool := found.get("method"), prune.BasePruningMethod):
            *earlier, newest = tool if isinstance(tool, prune.PruningContainer) else [tool]
            if (is_refused := getattr(newest, "dim", None) == 0) and earlier:
                tool._pruning_methods = tuple(earlier)  # type: ignore[attr-defined]
                module.register_forward_pre_hook(tool)
            return is_refused
    return False
