"""A weight's gradient that is kept as its factors, and is the dense gradient to all other code.

Being a subclass with `__torch_dispatch__`, it sees even what autograd's C++ does to it. The
operations of a usual training loop keep it small. Any other reads a dense copy or, if it could
write or keep a view, gives the gradient real memory for good.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only  # until pytrees are public

from sparse_linear._core.private import (
    backward_pass_id,
    dispatch_ignored,
    never_entered_by_compiler,
    no_torch_function,
    refuse_raw_access,
    storage_users,
    wrapper_subclass,
)
from sparse_linear._ops.rows import rows_of
from sparse_linear._ops.terms import Terms

_aten = torch.ops.aten


class FactoredGradient(Tensor):
    __torch_function__ = no_torch_function

    terms: Terms  # shared with its aliases
    has_memory = False

    def __new__(cls, terms: Terms) -> "FactoredGradient":
        form = terms.shape, None, None, None, terms.dtype, torch.strided, terms.device
        gradient = wrapper_subclass(cls, *form)  # keywords would take a third longer
        gradient.terms = terms
        refuse_raw_access(gradient)
        return gradient

    def is_written_out(self) -> bool:
        if (terms := self.terms).replays is not None and terms.replays.bring_back(terms):
            self.has_memory = False
        return terms.dense is not None

    @never_entered_by_compiler
    def written_out(self) -> Tensor:
        """An ordinary tensor on its memory, which it has from then on."""
        with dispatch_ignored():
            if not (self.is_written_out() and self.has_memory):
                self._point_at(self.terms.write_out())
            return Tensor.detach(self)

    def _point_at(self, memory: Tensor) -> None:
        with dispatch_ignored():
            _SET_DATA(self, memory)
        self.has_memory = True

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is self:
            return
        value = value.written_out() if type(value) is FactoredGradient else value.detach()
        self._point_at(value)
        self.terms = Terms(value, value.shape, self.terms.kernels)
        self.terms.replace((), None, value)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(_read(self))

    def __format__(self, spec: str) -> str:
        return format(_read(self), spec)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return memo.setdefault(id(self), copy.deepcopy(_read(self)))  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.written_out().__reduce_ex__(protocol)

    @classmethod
    @never_entered_by_compiler
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is _DETACH:  # autograd's, on every step
            alias = cls(args[0].terms)
            if alias.terms.dense is not None and args[0].is_written_out():
                alias._point_at(args[0].written_out())
            return alias
        kwargs = kwargs or {}
        if (keep_small := _KEEP_SMALL.get(function.overloadpacket)) and "out" not in kwargs:
            result = keep_small(function, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return _as_dense(function, args, kwargs)


_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_DETACH = _aten.detach.default


def _on_memory(name: str) -> Callable[..., Any]:
    def method(self: FactoredGradient, *args: Any, **kwargs: Any) -> Any:
        result = getattr(plain := self.written_out(), name)(*args, **kwargs)
        return self if result is plain else result

    return method


# These go to the memory without passing the dispatcher.
for _name in (
    *("numpy", "tolist", "data_ptr", "untyped_storage", "storage", "_typed_storage", "is_shared"),
    *("share_memory_", "as_subclass", "apply_", "map_", "map2_", "__dlpack__", "is_set_to"),
):
    setattr(FactoredGradient, _name, _on_memory(_name))


def _before_taking_memory(keys: Any, target: Tensor, source: Tensor) -> Any:
    if type(source) is FactoredGradient and type(target) is not FactoredGradient:
        source.written_out()
    return _stock_check.call_boxed(keys, target, source)


# `other.data = gradient` takes the memory, and asks only this first. No plain tensor has that key.
_CHECK, _KEY = "_has_compatible_shallow_copy_type", "PythonTLSSnapshot"
_stock_check = torch.library.get_kernel(f"aten::{_CHECK}", _KEY)
_library = torch.library.Library("aten", "IMPL")
_library.impl(_CHECK, _before_taking_memory, _KEY, with_keyset=True)


def _read(gradient: FactoredGradient) -> Tensor:
    return gradient.written_out() if gradient.is_written_out() else gradient.terms.read()


def _as_dense(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.Tag.inplace_view in function.tags and type(args[0]) is FactoredGradient:
        args[0].written_out()
        rest = tree_map_only(FactoredGradient, FactoredGradient.written_out, args[1:])
        with dispatch_ignored():
            return function(args[0], *rest, **kwargs)
    described = function._schema.arguments  # until an operator says in public what it aliases
    # A collective's schema does not say that it writes.
    kept = {a.name for a in described if a.alias_info or function.namespace != "aten"}

    def plain(name: str, argument: Any) -> Any:
        convert = FactoredGradient.written_out if name in kept else _read
        return tree_map_only(FactoredGradient, convert, argument)

    plain_args = [plain(a.name, given) for a, given in zip(described, args, strict=False)]
    result = function(*plain_args, **{name: plain(name, given) for name, given in kwargs.items()})
    is_in_place = bool(args) and isinstance(result, Tensor) and result is plain_args[0]
    return args[0] if is_in_place and function._schema.is_mutable else result


def _is_small(tensor: object) -> bool:
    return type(tensor) is FactoredGradient and not tensor.is_written_out()


def _is_in_place(function: Any) -> bool:
    return bool(function.overloadpacket.__name__.endswith("_"))


def _target(function: Any, gradient: FactoredGradient) -> FactoredGradient:
    return gradient if _is_in_place(function) else FactoredGradient(gradient.terms.copy())


def _add(function: Any, first: Any, second: Any, alpha: Any = 1) -> Any:
    if not _is_in_place(function) and not _is_small(first):
        first, second = second, first
    is_alike = isinstance(second, Tensor) and isinstance(first, Tensor) and _is_like(first, second)
    if alpha != 1 or not (
        is_alike and _is_small(first) and (_is_small(second) or second.is_sparse)
    ):
        return NotImplemented
    total = _target(function, first)
    if second.is_sparse:
        total.terms.add_rows(rows_of(second))
    else:
        total.terms.add(second.terms)
    return total


def _is_like(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


def _keeps_zeros(number: Any, gradient: Tensor, divides: bool) -> bool:
    """Asking a GPU would mean a wait, so there the untouched rows stay zero even for a NaN."""
    if isinstance(number, Tensor):
        if type(number) is not Tensor or number.shape not in ((), (1,)) or number.is_complex():
            return False
        if gradient.terms.kernels.has_streams:  # type: ignore[attr-defined]
            return True
        number = number.item()
    return (
        isinstance(number, int | float) and math.isfinite(number) and (number != 0 or not divides)
    )


def _scale(function: Any, gradient: Any, number: Any, **options: Any) -> Any:
    divides = "div" in function.__name__
    if not (divides or _is_in_place(function) or _is_small(gradient)):
        gradient, number = number, gradient
    if options or not (_is_small(gradient) and _keeps_zeros(number, gradient, divides)):
        return NotImplemented
    if not _is_in_place(function) and torch.result_type(gradient, number) != gradient.dtype:
        return NotImplemented
    result = _target(function, gradient)
    result.terms.scale(Tensor.div_ if divides else Tensor.mul_, number)
    return result


def _clamp(function: Any, gradient: Any, *limits: Any, **named: Any) -> Any:
    if not _is_small(gradient) or any(isinstance(x, Tensor) for x in (*limits, *named.values())):
        return NotImplemented
    if function(torch.zeros((), device="cpu"), *limits, **named) != 0:
        return NotImplemented
    result = _target(function, gradient)
    values = result.terms.as_rows().values
    changed = function(values, *limits, **named)
    values.copy_(changed)
    return result


def _norm(
    function: Any, gradient: Any, order: Any = 2, dim: Any = None, *rest: Any, **options: Any
) -> Any:
    """Zeros change no norm of an order that is not negative."""
    is_of_all = not dim or len({at % gradient.dim() for at in dim}) == gradient.dim()
    if not (_is_small(gradient) and is_of_all and (order is None or order >= 0)):
        return NotImplemented
    values = gradient.terms.as_rows().values
    values = values if values.numel() else values.new_zeros(1, 1)
    values = values.flatten() if gradient.dim() == 1 else values
    return function(values, order, *([dim] if dim is not None or rest else []), *rest, **options)


def _zero(function: Any, gradient: FactoredGradient) -> Any:
    """It becomes small again, unless something still looks at its memory."""
    terms = gradient.terms
    if gradient.is_written_out():
        assert terms.dense is not None
        own_users = 2 + gradient.has_memory  # with `dense` and the storage's Python object
        if (
            storage_users(terms.dense.untyped_storage()._cdata) > own_users
            or gradient.shape != terms.shape
        ):
            terms.rows = None
            return NotImplemented
        with dispatch_ignored():
            _SET_DATA(gradient, FactoredGradient(terms))
        gradient.has_memory = False
    terms.clear()
    return gradient


def _clone(function: Any, gradient: Any, **options: Any) -> Any:
    return FactoredGradient(gradient.terms.copy()) if _is_small(gradient) else NotImplemented


def _record_stream(function: Any, gradient: Any, stream: Any) -> Any:
    if not _is_small(gradient):
        return NotImplemented
    for part in gradient.terms.parts():
        function(part, stream)
    return None


def _new_like(function: Any, gradient: Any, size: Any, stride: Any, **options: Any) -> Any:
    """With `copy_`, this is how autograd clones a gradient that a hook has kept."""
    is_same = (tuple(size), tuple(stride)) == (gradient.shape, gradient.stride())
    if (
        backward_pass_id() == -1
        or not is_same
        or options.get("dtype") not in (None, gradient.dtype)
    ):
        return NotImplemented
    return FactoredGradient(Terms(gradient, gradient.terms.shape, gradient.terms.kernels))


def _copy(function: Any, target: Any, source: Any, *rest: Any, **options: Any) -> Any:
    if not (_is_small(target) and _is_small(source) and _is_like(target, source)):
        return NotImplemented
    if target.terms is not source.terms:
        target.terms.clear()
        target.terms.add(source.terms)
    return target


def _unscale(function: Any, gradients: list[Any], *rest: Any) -> Any:
    """GradScaler's, which looks for infinities too."""
    values = [g.terms.as_rows().values if _is_small(g) else g for g in gradients]
    return _as_dense(function, (values, *rest), {})


def _for_each(name: str) -> Callable[..., Any]:
    def each(function: Any, tensors: list[Tensor], *arguments: Any, **options: Any) -> Any:
        if any(isinstance(argument, list | tuple) for argument in arguments):
            return NotImplemented
        one = torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name)
        results = [one(tensor, *arguments, **options) for tensor in tensors]
        return None if name.endswith("_") else results

    return each


_KEEP_SMALL: dict[Any, Callable[..., Any]] = {
    getattr(_aten, name): handler
    for handler, names in (
        (_add, "add add_"),
        (_scale, "mul mul_ div div_"),
        (_clamp, "clamp clamp_ clamp_min_ clamp_max_ nan_to_num_"),
        (_norm, "linalg_vector_norm"),
        (_zero, "zero_"),
        (_clone, "clone"),
        (_record_stream, "record_stream"),
        (_new_like, "new_empty_strided"),
        (_copy, "copy_"),
        (_unscale, "_amp_foreach_non_finite_check_and_unscale_"),
    )
    for name in names.split()
} | {
    getattr(_aten, f"_foreach_{name}"): _for_each(name)
    for name in ("norm", "mul_", "div_", "zero_", "clamp_min_", "clamp_max_")
}
