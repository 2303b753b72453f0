"""Tells a tensor's keeper before anything reads or writes its elements.

A guarded tensor is the same object with another class, whose `__torch_function__` sees each use.
The keeper answers by bringing the elements up to date and releasing the tensor.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.multiprocessing.reductions import reduce_tensor

from sparse_linear._compat import (
    Caller,
    as_if_called_by_user,
    caller,
    is_dtensor,
    is_inspected_by_compiler,
    is_jit_tracing,
    never_entered_by_compiler,
    not_compiled,
    overrides_ignored,
    subclasses_ignored,
)
from sparse_linear._training import views
from sparse_linear._training.uses import (
    MAKES_ONE_LIKE_IT,
    NEEDS_NO_ELEMENTS,
    READS_ONLY_SELF,
    UNANNOUNCED_METHODS,
    name_of,
)


class Keeper(Protocol):
    def interrupt(self, cause: str) -> None: ...


class Post(NamedTuple):
    tensor: "weakref.ref[Tensor]"
    plain: Tensor  # the same memory, unguarded; of a DTensor, this rank's part
    keeper: Keeper


# By the tensor's id. An attribute on the tensor would make a cycle, and be copied with it.
posts: dict[int, Post] = {}


def protect(tensor: Tensor, plain: Tensor, keeper: Keeper) -> None:
    key = id(tensor)
    posts[key] = Post(weakref.ref(tensor, lambda _: posts.pop(key, None)), plain, keeper)
    tensor.__class__ = _guarded_class(type(tensor))


@functools.cache
def _guarded_class(kind: type[Tensor]) -> type[Tensor]:
    if kind in (Tensor, nn.Parameter):
        return GuardedParameter if kind is nn.Parameter else GuardedTensor
    return _GuardedType(f"Guarded{kind.__name__}", (GuardedTensor, kind), {"_unguarded": kind})


def release(keys: Iterable[int], keeper: Keeper) -> None:
    for key in keys:
        if (post := posts.get(key)) is not None and post.keeper is keeper:
            _restore_class(post.tensor())
            posts.pop(key, None)


def interrupt(tensor: object, cause: str) -> None:
    """If the tensor is guarded, has it brought up to date and released."""
    if (post := posts.get(id(tensor))) is not None:
        post.keeper.interrupt(cause)
    _restore_class(tensor)


def plain_of(tensor: Tensor) -> Tensor:
    """The same memory, whose shape and type are quick to ask for. Its rows may be behind."""
    post = posts.get(id(tensor))
    return tensor if post is None else post.plain


def _restore_class(tensor: object) -> None:
    if isinstance(tensor, GuardedTensor):
        tensor.__class__ = tensor._unguarded


def _interrupt_all(cause: str) -> None:
    for post in list(posts.values()):
        post.keeper.interrupt(cause)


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
    if is_inspected_by_compiler():  # it reads no elements, and expects the class to stay
        with subclasses_ignored():
            return function(*args, **kwargs)
    if function is torch.autograd.grad and not kwargs.get("materialize_grads"):
        args = (args[0], _as_edges(args[1]))
    elif function is torch.autograd.backward and kwargs.get("inputs"):
        kwargs = kwargs | {"inputs": _as_edges(kwargs["inputs"])}
    elif not _guarded_within((args, kwargs)):  # it lies in some other container
        _interrupt_all(name_of(function))
    for tensor in _guarded_within((args, kwargs)):
        if is_jit_tracing():
            views.note_tracing(tensor)
        interrupt(tensor, name_of(function))
    if is_jit_tracing():
        return as_if_called_by_user(function, *args, **kwargs)
    return function(*args, **kwargs)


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
        if caller() is Caller.PYTREE and not is_inspected_by_compiler():
            _interrupt_all("a call that is given it, such as torch.func's or checkpoint")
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
        reads_nothing = (
            function in NEEDS_NO_ELEMENTS
            or (function in READS_ONLY_SELF and type(args[0]) is Tensor)
            # A DTensor's dispatcher goes by the exact class.
            or (function in MAKES_ONE_LIKE_IT and not any(map(is_dtensor, args)))
        )
        # A collective asks for the type of a tensor in a list, and then hands it to C++.
        is_prelude = not is_compiling() and (is_jit_tracing() or caller() is Caller.COLLECTIVE)
        if reads_nothing and not is_prelude:
            # Modes have seen the call. With one active, Dynamo would come here again for ever.
            with overrides_ignored():
                return function(*args, **(kwargs or {}))
        return _flush_deferred_rows_and_call(function, args, kwargs or {})

    @never_entered_by_compiler
    def detach(self) -> Tensor:
        if is_compiling():
            return Tensor.detach(self)
        interrupt(self, "detach(), as in weight averaging")
        detached, called_by = self.detach(), caller()
        if called_by is Caller.STATE_DICT:
            views.allow(detached)
        elif called_by is Caller.PARAMETER and type(self) is nn.Parameter:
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
    interrupt(tensor, "sending it to another process")
    return reduce_tensor(tensor)


for _kind in (GuardedTensor, GuardedParameter):  # multiprocessing goes by the exact class
    ForkingPickler.register(_kind, _reduce_for_another_process)
