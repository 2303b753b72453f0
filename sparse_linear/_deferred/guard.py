"""Has a tensor's rows brought up to date before anything reads or writes its elements.

A guarded tensor is the same object with another class, whose `__torch_function__` sees each use.
Some calls hand a tensor to C++ unseen, so meanwhile it points at one NaN, and not at stale rows.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.multiprocessing.reductions import reduce_tensor

from sparse_linear._core.arguments import ORDINARY_TYPES
from sparse_linear._core.kernels import traced_kernels
from sparse_linear._core.private import (
    is_jit_tracing,
    never_entered_by_compiler,
    not_compiled,
    overrides_ignored,
    subclasses_ignored,
)
from sparse_linear._core.slots import Slot, memory_of, settle, slots, state_dict_entries
from sparse_linear._deferred import by_rows
from sparse_linear._deferred.uses import (
    DESCRIBES_MEMORY,
    MAKES_ONE_LIKE_IT,
    NEEDS_NO_ELEMENTS,
    ON_THE_GRADIENT,
    READS_ONLY_SELF,
    UNANNOUNCED_METHODS,
    is_own_operator,
    name_of,
)

_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


class Guard:
    """It keeps the slot alive, but not the tensor. If that dies, `on_death` is given its id."""

    def __init__(
        self, tensor: Tensor, memory: Tensor, slot: Slot, on_death: Callable[[int], None]
    ) -> None:
        self.memory = memory  # unguarded; of a DTensor, this rank's part
        self._slot = slot
        self._stand_in: Tensor | None = None
        self._key, self._is_parameter = id(tensor), id(tensor) in slots
        self._tensor = weakref.finalize(tensor, on_death, self._key)
        self._tensor.atexit = False

    def start(self) -> None:
        if found := self._tensor.peek():
            tensor = found[0]
            slots[self._key] = self._slot
            tensor.__class__ = _guarded_class(kind := type(tensor))
            if kind in ORDINARY_TYPES:
                with torch.inference_mode(self.memory.is_inference()), overrides_ignored():
                    self._stand_in = self.memory.new_full((), torch.nan).expand(self.memory.shape)
                    tensor.data = self._stand_in

    def end(self) -> None:
        if found := self._tensor.peek():
            tensor = found[0]
            if self._stand_in is not None:
                with torch.inference_mode(self.memory.is_inference()), overrides_ignored():
                    if tensor.data_ptr() == self._stand_in.data_ptr():
                        tensor.data = self.memory
            if isinstance(tensor, GuardedTensor):
                tensor.__class__ = tensor._unguarded
            if not self._is_parameter:
                slots.pop(self._key, None)
            self._tensor.detach()


@functools.cache
def _guarded_class(kind: type[Tensor]) -> type[Tensor]:
    if kind in (Tensor, nn.Parameter):
        return GuardedParameter if kind is nn.Parameter else GuardedTensor
    return _GuardedType(f"Guarded{kind.__name__}", (GuardedTensor, kind), {"_unguarded": kind})


def _settle_all(cause: str) -> None:
    for slot in list(slots.values()):
        slot.updater.settle(cause)


# These parts of PyTorch announce themselves in no public way, up to 2.13.
_Caller: TypeAlias = Literal["parameter", "state_dict", "pytree", "collective"]
_CALLERS: dict[object, _Caller] = {
    ("torch.nn.parameter", "__new__"): "parameter",
    ("torch.nn.modules.module", "_save_to_state_dict"): "state_dict",
    "torch.utils._pytree": "pytree",
    "torch.distributed.distributed_c10d": "collective",
    ("torch._utils", "_handle_complex"): "collective",  # for nn.DataParallel
}


def _caller() -> _Caller | None:
    frame = sys._getframe(2)
    module = frame.f_globals.get("__name__")
    return _CALLERS.get(module) or _CALLERS.get((module, frame.f_code.co_name))


def _is_inspected_by_compiler() -> bool:
    """Dynamo looks at real tensors to make fake ones. Up to 2.13 it has no public sign of that."""
    return torch._guards.CompileContext.try_get() is not None


def _is_for_the_compiler() -> bool:
    return is_compiling() or _is_inspected_by_compiler()


def _guarded_within(argument: object) -> list[Tensor]:
    if isinstance(argument, dict):
        argument = list(argument.values())
    elif isinstance(argument, slice):
        argument = (argument.start, argument.stop, argument.step)
    if isinstance(argument, list | tuple):
        return [tensor for item in argument for tensor in _guarded_within(item)]
    return [argument] if isinstance(argument, GuardedTensor) else []


@not_compiled
def _flush_deferred_rows_and_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if _is_inspected_by_compiler():  # it reads no elements, and expects the class to stay
        with subclasses_ignored():
            return function(*args, **kwargs)
    if function is torch.autograd.grad and not kwargs.get("materialize_grads"):
        args = (args[0], _as_edges(args[1]))
    elif function is torch.autograd.backward and kwargs.get("inputs"):
        kwargs = kwargs | {"inputs": _as_edges(kwargs["inputs"])}
    elif not _guarded_within((args, kwargs)):  # it lies in some other container
        _settle_all(name_of(function))
    for tensor in _guarded_within((args, kwargs)):
        settle(tensor, name_of(function))
    if is_jit_tracing():
        raise RuntimeError(
            "torch.jit.trace cannot record a weight whose rows are behind. Call optimizer.flush() "
            "or model.eval() first."
        )
    return function(*args, **kwargs)


def _on_a_few_rows(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (look_up := by_rows.LOOKUPS.get(function)) is not None:
        return look_up(*args, **kwargs)
    if function not in by_rows.INDEXING or kwargs or _guarded_within(args[1:]):
        return NotImplemented
    return by_rows.index(function, *args)


def _as_edges(inputs: Iterable[Any]) -> tuple[Any, ...]:
    """Autograd needs only their place in the graph."""
    with subclasses_ignored():
        return tuple(
            torch.autograd.graph.get_gradient_edge(x)
            if isinstance(x, GuardedTensor) and x.requires_grad
            else x
            for x in inputs
        )


class _GuardedType(type(nn.Parameter)):  # type: ignore[misc]
    def __hash__(cls) -> int:
        # torch.func wraps its arguments in C++. Before that it only looks up their types.
        if _caller() == "pytree" and not _is_inspected_by_compiler():
            _settle_all("a call that is given it, such as torch.func's or checkpoint")
        return id(cls) >> 4


class GuardedTensor(Tensor, metaclass=_GuardedType):
    """A tensor with deferred updates. It turns back into a plain one when it is used."""

    _unguarded: Any = Tensor

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(weight)(data)` is a common way to make another like it."""
        return cls._unguarded(*args, **kwargs)

    @classmethod
    @never_entered_by_compiler
    def __torch_function__(
        cls,
        function: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function in ON_THE_GRADIENT:  # every step does this, so it comes first
            with overrides_ignored():
                return function(*args)
        reads_nothing = (
            function in NEEDS_NO_ELEMENTS
            or is_own_operator(function)
            or (function in READS_ONLY_SELF and type(args[0]) is Tensor)
            # A DTensor's dispatcher goes by the exact class.
            or (function in MAKES_ONE_LIKE_IT and not any(hasattr(x, "device_mesh") for x in args))
        )
        # A collective asks for the type of a tensor in a list, and then hands it to C++.
        is_prelude = not is_compiling() and (is_jit_tracing() or _caller() == "collective")
        if reads_nothing and not is_prelude:
            # Modes have seen the call. With one active, Dynamo would come here again for ever.
            with overrides_ignored():
                if function in DESCRIBES_MEMORY and not _is_for_the_compiler():
                    memory = args[0] if hasattr(args[0], "device_mesh") else memory_of(args[0])
                    args = (memory, *args[1:])
                return function(*args, **(kwargs or {}))
        if not (is_prelude or _is_for_the_compiler()) and traced_kernels() is None:
            if function == _DATA and type(args[0]) is GuardedParameter:
                frame = sys._getframe(1)
                if by_rows.is_subscripted_at_once(frame.f_code, frame.f_lasti):
                    return by_rows.DataOf(args[0])
            elif (result := _on_a_few_rows(function, args, kwargs or {})) is not NotImplemented:
                return result
        return _flush_deferred_rows_and_call(function, args, kwargs or {})

    @never_entered_by_compiler
    def detach(self) -> Tensor:
        if is_compiling():
            return Tensor.detach(self)
        settle(self, "detach(), as in weight averaging")
        detached, called_by = self.detach(), _caller()
        if called_by == "state_dict":
            state_dict_entries[id(detached)] = detached
        elif called_by == "parameter" and type(self) is nn.Parameter:
            return nn.Parameter(detached)  # it insists on the type of its argument
        return detached


class GuardedParameter(GuardedTensor, nn.Parameter):  # type: ignore[metaclass]
    """A parameter with deferred updates. It turns back into a plain one when it is used."""

    _unguarded = nn.Parameter


def _announced(name: str) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        kind = getattr(args[0], "_unguarded", type(args[0]))
        return _flush_deferred_rows_and_call(getattr(kind, name), args, kwargs)

    return method


for _name in UNANNOUNCED_METHODS:
    setattr(GuardedTensor, _name, _announced(_name))


def _reduce_for_another_process(tensor: Tensor) -> Any:
    settle(tensor, "sending it to another process")
    return reduce_tensor(tensor)


for _kind in (GuardedTensor, GuardedParameter):  # multiprocessing goes by the exact class
    ForkingPickler.register(_kind, _reduce_for_another_process)
