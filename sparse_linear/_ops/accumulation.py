"""COO gradients that autograd adds up in linear time, and in float16 on the CPU too.

PyTorch copies all the rows so far for each sum, and has no sparse sum of halves.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from sparse_linear._core.private import (
    Function,
    coo_indices,
    coo_values,
    dispatch_ignored,
    no_torch_function,
    storage_users,
    with_class,
)
from sparse_linear._core.reference import widened
from sparse_linear._ops.rows import rows_of

_aten = torch.ops.aten

# For a sum that has room to grow, by the storage of its values: where each row probably is.
_places: "weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor]" = weakref.WeakKeyDictionary()
_USERS_WHEN_ALONE = 3  # the COO tensor, the part taken from it, and the storage's Python object


def _add_in_place(total: Tensor, gradient: Tensor) -> Tensor:
    """Adds to the rows that it has, and puts the others after them."""
    row_ids, values = coo_indices(total)[0].detach(), coo_values(total)
    _set_parts(total, row_ids, values)  # an alias keeps the old parts, and so counts as a user
    places = _places.pop(values.untyped_storage(), None)
    if places is None or len(places) != len(total) or not (_is_own(row_ids) and _is_own(values)):
        (row_ids,), values = (part.clone() for part in rows_of(total))
        values = values.view(len(values), *total.shape[1:])
        places = row_ids.new_zeros(len(total), dtype=torch.int32)
        places[row_ids] = torch.arange(len(row_ids), dtype=torch.int32, device=places.device)
    added_ids, count = coo_indices(gradient)[0], len(row_ids)
    found = places[added_ids].long().clamp(max=count - 1)
    is_new = row_ids[found] != added_ids if count > 0 else torch.ones_like(found, dtype=torch.bool)
    new_ids = added_ids[is_new]
    end = count + len(new_ids)
    row_ids, values = (_lengthened(part, end, len(total)) for part in (row_ids, values))
    row_ids[count:], values[count:] = new_ids, 0
    found[is_new] = torch.arange(count, end, device=places.device)
    places[added_ids] = found.int()
    values.index_add_(0, found, coo_values(gradient))
    _places[values.untyped_storage()] = places
    _set_parts(total, row_ids, values)
    return total


def _set_parts(total: Tensor, row_ids: Tensor, values: Tensor) -> None:
    total.data = torch.sparse_coo_tensor(
        row_ids[None], values, total.shape, device=values.device, check_invariants=False
    )


def _is_own(part: Tensor) -> bool:
    """Whether it starts its storage, and nothing else could see a write there."""
    is_alone = storage_users(part.untyped_storage()._cdata) == _USERS_WHEN_ALONE
    return is_alone and part.storage_offset() == 0 and part.is_contiguous()


def _lengthened(rows: Tensor, count: int, most: int) -> Tensor:
    shape = (count, *rows.shape[1:])
    if rows.untyped_storage().nbytes() >= torch.Size(shape).numel() * rows.itemsize:
        return rows.as_strided(shape, rows.new_empty(shape, device="meta").stride(), 0)
    room = rows.new_empty((max(min(2 * count, most), count), *shape[1:]))
    room[: len(rows)] = rows
    return room[:count]


class _Summable(Tensor):
    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_sum = function in (_aten.add.Tensor, _aten.add_.Tensor)
        if is_sum and any(type(x) not in (Tensor, cls) for x in args if isinstance(x, Tensor)):
            return NotImplemented
        with dispatch_ignored():
            if not (is_sum and all(isinstance(x, Tensor) and x.is_sparse for x in args)):
                return function(*args, **(kwargs or {}))
            first, second = args
            is_ours = type(second) is cls and second.is_coalesced() and first.dtype == second.dtype
            if function is _aten.add_.Tensor and is_ours and not kwargs and first.sparse_dim() == 1:
                return _add_in_place(first, second)
            total = torch.add(widened(first), widened(second), **(kwargs or {}))
            if function is _aten.add_.Tensor:
                return first.copy_(total.to(first.dtype))
            total = total.to(torch.promote_types(first.dtype, second.dtype))
        return with_class(cls, total)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


class MakeSummable(Function):
    """The same gradient, whose rows are distinct. What autograd leaves in `.grad` is plain."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor) -> Tensor:
        return with_class(_Summable, gradient)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream
