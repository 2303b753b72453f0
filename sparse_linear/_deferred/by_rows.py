"""Uses of a guarded weight that need only a few of its rows, and leave the others behind."""

import dis
import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparse_linear._core.private import overrides_ignored
from sparse_linear._core.slots import memory_of, settle, slot_of
from sparse_linear._ops import lookup

_MOST_SHARE = 8  # for more than one row in this many, the full pass is about as cheap

_READS: set[Any] = {Tensor.__getitem__, Tensor.index_select, torch.index_select}
INDEXING = _READS | {Tensor.__setitem__, Tensor.index_fill_, Tensor.index_copy_, Tensor.index_add_}

LOOKUPS: dict[Any, Callable[..., Tensor]] = {
    functional.embedding: lookup.embedding,
    functional.embedding_bag: lookup.embedding_bag,
}


def _rows_of(key: Any, like: Tensor) -> Tensor | None:
    """Those that an index can reach, if they are few."""
    first, count = key[0] if isinstance(key, tuple) and key else key, len(like)
    if type(first) is int and -count <= first < count:
        first = slice(first, first + 1 or None)
    if isinstance(first, slice) and all(
        type(n) in (int, type(None)) for n in (first.start, first.stop)
    ):
        rows = range(count)[first]
        if len(rows) <= max(count // _MOST_SHARE, 1):  # made in place, since a copy would wait
            return torch.arange(len(rows), device=like.device) * rows.step + rows.start
    if isinstance(first, list) and all(type(row) is int and abs(row) <= count for row in first):
        first = torch.tensor(first, dtype=torch.int64, device="cpu")
    if type(first) is not Tensor or first.dtype not in (torch.int32, torch.int64):
        return None
    return first.flatten().to(like.device) % count


def index(function: Callable[..., Any], weight: Tensor, *args: Any, is_data: bool = False) -> Any:
    """`function(weight, *args)`, for one of `INDEXING`. NotImplemented if it needs every row."""
    if function in (Tensor.__getitem__, Tensor.__setitem__):
        key = args[0]
    elif len(args) >= 2 and args[0] == 0:  # the others take a dim first
        key = args[1]
    else:
        return NotImplemented
    is_recorded = torch.is_grad_enabled() and weight.requires_grad and not is_data
    may_record_write = function not in _READS and torch.is_grad_enabled()
    if may_record_write and (is_recorded or any(getattr(x, "requires_grad", False) for x in args)):
        return NotImplemented
    if hasattr(weight, "device_mesh") or (slot := slot_of(weight)) is None:
        return NotImplemented
    if (rows := _rows_of(key, memory_of(weight))) is None:
        return NotImplemented
    memory = slot.updater.lend_rows(weight, rows)
    result = function(memory.data if is_data else memory, *args)
    if not is_recorded or memory is weight:
        return weight if result is memory else result
    with overrides_ignored():  # the graph comes from the weight, and the numbers from its memory
        recorded = function(weight, *args).clone()
    recorded.data = result
    return recorded


class DataOf:
    """Stands for `weight.data` in `weight.data[row]`. The real one would show every row."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    def __getitem__(self, key: Any) -> Any:
        return self._subscript(Tensor.__getitem__, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._subscript(Tensor.__setitem__, key, value)

    def _subscript(self, function: Callable[..., Any], key: Any, *value: Any) -> Any:
        result = index(function, self._weight, key, *value, is_data=True)
        if result is not NotImplemented:
            return result
        settle(self._weight, ".data")
        return function(self._weight.data, key, *value)


@functools.lru_cache(256)
def is_subscripted_at_once(code: CodeType, offset: int) -> bool:
    """Whether this is the `.data` of `x.data[name.name]` or of `x.data[0]`. It may miss some."""
    steps = [step for step in dis.get_instructions(code) if step.offset > offset]
    before = [step for step in dis.get_instructions(code) if step.offset <= offset][-1]
    loads = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
    if (before.opname, before.argval) != ("LOAD_ATTR", "data"):
        return False
    if steps[0].opname.removesuffix("_BORROW") not in loads:
        return False
    last = next(step for step in steps[1:] if step.opname != "LOAD_ATTR")
    is_binary_subscript = (last.opname, last.argrepr) == ("BINARY_OP", "[]")
    return is_binary_subscript or last.opname in ("BINARY_SUBSCR", "STORE_SUBSCR")
