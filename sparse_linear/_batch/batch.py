"""SparseBatch: a CSR matrix in three plain tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.utils._pytree import GetAttrKey, register_pytree_node  # until pytrees are public

from sparse_linear._batch import gather, traced
from sparse_linear._batch.capacity import fill, new_buffers
from sparse_linear._batch.dense import as_tensor
from sparse_linear._batch.memory import array_of, is_readable, may_borrow
from sparse_linear._batch.parts import Array, compressed, owned, signed, values_for
from sparse_linear._batch.tensor_methods import LikeATensor
from sparse_linear._core import streams
from sparse_linear._core.coordinates import (
    add_up,
    flatten,
    offsets_of_rows,
    row_of_each_entry,
    unflatten,
)
from sparse_linear._core.native import HAS_KERNELS, cpu_module
from sparse_linear._core.private import is_exporting, is_tracing_by_mode, never_entered_by_compiler
from sparse_linear._core.validation import (
    check_offset_count,
    check_real,
    check_structure,
    checked_dims,
    checked_shape,
    refuse_tracing,
)

PARTS = ("offsets", "indices", "values")


_CSR_TYPES = (sp.csr_array, sp.csr_matrix) if HAS_KERNELS else ()


class SparseBatch(LikeATensor):
    """Sparse rows, compressed: row `r` holds the entries `offsets[r]` to `offsets[r + 1] - 1`.

    Entries of a row may come in any order, and repeated columns add up. The arrays are checked
    once, here, and used without a copy where their types and strides allow.

    Args:
        offsets: where each row starts, and where the last one ends.
        indices: the column of each stored entry.
        values: the value of each stored entry. Gradients flow to it.
        shape: `(..., features)`. All dimensions but the last are flattened into rows.

    Example:
        >>> x = sl.SparseBatch([0, 2, 3], [2, 0, 1], torch.tensor([1.0, 2.0, 3.0]), shape=(2, 3))
        >>> x.to_dense()
        tensor([[2., 0., 1.],
                [0., 3., 0.]])
    """

    __slots__ = ("_borrows", "_buffers", "indices", "offsets", "shape", "values")

    offsets: Tensor
    indices: Tensor
    values: Tensor
    shape: torch.Size
    _borrows: bool  # whether its arrays may change where autograd does not see it
    _buffers: traced.Parts  # set only by `with_capacity`

    def __init__(self, offsets: Array, indices: Array, values: Array, shape: Sequence[int]) -> None:
        self.shape = checked_shape(shape)
        self.offsets, self.indices, self.values = compressed(offsets, indices, values)
        self._borrows = may_borrow(self.offsets, self.indices, self.values)
        check_offset_count(self.offsets, math.prod(self.shape[:-1]))
        if torch.compiler.is_compiling():
            parts = traced.checked(self.offsets, self.indices, self.values, self.shape[-1])
            self.offsets, self.indices, self.values = parts
        else:
            check_structure(self.offsets, self.indices, self.shape[-1])

    @property
    def nnz(self) -> int:
        """The number of stored entries, with explicit zeros, repeats and any spare room."""
        return self.indices.shape[0]

    @property
    def dtype(self) -> torch.dtype:
        """The type of the values."""
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        """The device that holds the three arrays."""
        return self.values.device

    def __len__(self) -> int:
        return self.shape[0]

    # It has no __iter__, with which Lightning would look for the batch size inside its rows.
    def __getitem__(self, key: Any) -> Any:
        """A copy of the part that ints, slices and at most one index array or mask select.

        It is a SparseBatch, unless an int picks one column, which gives a dense tensor.
        """
        *of_rows, of_columns = gather.key_for_each_dim(key, self.shape)
        if gather.takes_all(of_columns):
            return self._take_rows(of_rows)
        takes_every_row = all(map(gather.takes_all, of_rows))
        x = self._without_spare_room() if takes_every_row else self._take_rows(of_rows)
        return x._take_columns(of_columns)

    def __matmul__(self, dense: Any) -> Tensor:
        """For a matrix or a vector. The result has the type of `dense`."""
        from sparse_linear._ops.addmm import addmm  # which is built on this class

        if isinstance(dense, np.ndarray):
            dense = as_tensor(dense, "the right side of @")
            is_kept = torch.is_grad_enabled() and self.values.requires_grad
            dense = dense.clone() if is_kept else dense  # the array may change
        if not isinstance(dense, Tensor) or dense.layout != torch.strided:
            got = dense.layout if isinstance(dense, Tensor) else type(dense).__name__
            raise TypeError(f"the right side of @ must be a dense tensor or array, but is {got}")
        if dense.dim() == 1:
            return addmm(None, self, dense[:, None])[..., 0]
        return addmm(None, self, dense)

    def sum(self, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
        """`Tensor.sum`, with a dense result. `x.sum(-1)` has the total of each row.

        Args:
            dim: the dimension or dimensions to add up. None means all of them.
            keepdim: whether those stay in the result, with size one.
        """
        summed = checked_dims(dim, self.shape)
        x = self._without_spare_room()
        kept = [at for at in range(len(x.shape)) if at not in summed]
        coordinates, sizes = x._coordinates(), tuple(x.shape[at] for at in kept)
        slots = flatten([coordinates[at] for at in kept], sizes, like=x.indices)
        # Terms are added one at a time, so in float32 a long sum would lose digits.
        wide = torch.float32 if x.values.is_mps else torch.float64
        sums = x._add_up(slots, math.prod(sizes), wide)
        ones = [1 if at in summed else size for at, size in enumerate(x.shape)]
        return sums.view(ones if keepdim else sizes)

    def __repr__(self) -> str:
        return (
            f"SparseBatch(shape={tuple(self.shape)}, nnz={self.nnz}, dtype={self.dtype}, "
            f"device='{self.device}')"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        x = self._without_spare_room()
        return SparseBatch, (x.offsets, x.indices, x.values, tuple(x.shape))

    def with_values(self, values: Array) -> SparseBatch:
        """The same entries with other `values`, such as `x.with_values(x.values.log1p())`."""
        tensor, _ = values_for(self.indices, values)
        return self._with_own_values(owned(tensor))

    def with_capacity(self, entries: int) -> SparseBatch:
        """A copy with room for `entries` stored entries, into which `copy_` puts other batches.

        Its memory never moves, so a CUDA graph can read it. On a GPU, `indices`, `values` and
        `nnz` include the spare room after `offsets[-1]`, which counts for nothing.
        """
        fixed = trusted_batch(self.offsets, self.indices, self.values, self.shape)
        fixed._buffers = new_buffers(self.offsets, self.indices, self.values, entries)
        return fixed.copy_(self._without_spare_room())

    def copy_(self, batch: SparseBatch, non_blocking: bool = False) -> SparseBatch:
        """Overwrites a result of `with_capacity` with a batch of its shape, from any device.

        Args:
            batch: a SparseBatch whose stored entries fit the capacity.
            non_blocking: as for `Tensor.copy_`.
        """
        if not hasattr(self, "_buffers"):
            raise TypeError("only a batch made by with_capacity() can be overwritten")
        if not isinstance(batch, SparseBatch):
            raise TypeError(
                f"expected a SparseBatch, but got {type(batch).__name__}. Use sl.as_batch()."
            )
        if batch.shape != self.shape:
            raise ValueError(
                f"the batch has shape {tuple(batch.shape)}, but this one is fixed at "
                f"{tuple(self.shape)}. Drop a short last batch, or pass it to the model itself."
            )
        if not streams.is_on_gpu(batch.values):
            check_structure(batch.offsets, batch.indices, batch.shape[-1])
        parts = fill(self._buffers, (batch.offsets, batch.indices, batch.values), non_blocking)
        self.offsets, self.indices, self.values = parts
        return self

    def to(
        self,
        device: torch.device | str | int | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> SparseBatch:
        """Moves the batch, casts its values, or both, as `Tensor.to` does.

        Args:
            device: where the three arrays go. A type given here is taken for `dtype`.
            dtype: the new type of the values.
            non_blocking: as for `Tensor.to`.
        """
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        values = self.values.to(device, dtype, non_blocking)
        if values is self.values:
            return self
        check_real(values)
        if values.device == self.device:
            return self._with_own_values(values)
        if self.values.is_cpu:
            # The last chance to check without waiting for a device.
            check_structure(self.offsets, self.indices, self.shape[-1])
        x = self if values.is_cuda else self._without_spare_room()
        offsets = x.offsets.to(values.device, non_blocking=non_blocking)
        indices = x.indices.to(values.device, non_blocking=non_blocking)
        return trusted_batch(offsets, indices, values if x is self else values[: x.nnz], x.shape)

    def pin_memory(self) -> SparseBatch:
        """A copy in page-locked memory, from which `to(non_blocking=True)` does not wait."""
        offsets, indices, values = (getattr(self, name).pin_memory() for name in PARTS)
        return trusted_batch(offsets, indices, values, self.shape)

    def coalesce(self) -> SparseBatch:
        """The same matrix with each row sorted by column and its repeated columns added up."""
        x, features = self._without_spare_room(), max(self.shape[-1], 1)
        positions, slots = (x._rows() * features + x.indices).unique(return_inverse=True)
        values = x._add_up(slots, len(positions))
        offsets = offsets_of_rows(positions // features, len(self.offsets) - 1)
        return trusted_batch(offsets, positions % features, values, self.shape)

    def to_dense(self) -> Tensor:
        """A dense copy, in which repeated columns are added up."""
        x = self._without_spare_room()
        positions = x._rows() * x.shape[-1] + x.indices
        return x._add_up(positions, math.prod(x.shape)).view(x.shape)

    def to_scipy(self) -> sp.csr_array[Any] | sp.coo_array[Any]:
        """A copy as a CSR array, or as COO if it is not 2-D. 16-bit floats become float32."""
        x = self._without_spare_room()
        values = x.values.detach().cpu()
        if values.dtype == torch.bool and x._has_repeats():  # SciPy would not add them up
            values = values.long()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()
        coordinates: Any = tuple(axis.cpu().numpy() for axis in x._coordinates())
        if len(self.shape) != 2:
            return sp.coo_array((values.numpy(), coordinates), shape=tuple(self.shape), copy=True)
        parts = (values.numpy(), coordinates[-1], self.offsets.cpu().numpy())
        return sp.csr_array(parts, shape=(self.shape[0], self.shape[1]), copy=True)

    def to_torch(self) -> Tensor:
        """A coalesced copy as a CSR tensor, or as COO if it is not 2-D."""
        x = self.coalesce()
        if len(x.shape) == 2:
            return torch.sparse_csr_tensor(
                x.offsets, x.indices, x.values, x.shape, device=x.device, check_invariants=False
            )
        indices = torch.stack(x._coordinates())
        return torch.sparse_coo_tensor(
            indices, x.values, x.shape, device=x.device, is_coalesced=True, check_invariants=False
        )

    def _with_own_values(self, values: Tensor) -> SparseBatch:
        offsets, indices = owned(self.offsets), owned(self.indices)
        borrows = self._borrows and torch.compiler.is_compiling()  # which may drop those copies
        return trusted_batch(offsets, indices, values, self.shape, borrows)

    def _without_spare_room(self) -> SparseBatch:
        """Only a batch on a GPU can have any, and finding out waits. An export refuses it."""
        if not streams.is_on_gpu(self.offsets) or is_tracing_by_mode():
            return self._checked_if_exported()
        if not 0 <= (end := int(self.offsets[-1])) < self.nnz:
            return self
        return trusted_batch(self.offsets, self.indices[:end], self.values[:end], self.shape)

    def _checked_if_exported(self) -> SparseBatch:
        """An exported graph is handed bare arrays, which nothing has checked."""
        if not is_exporting():
            return self
        parts = traced.checked(self.offsets, self.indices, self.values, self.shape[-1])
        return trusted_batch(*parts, self.shape)

    def _take_rows(self, keys: list[Any]) -> SparseBatch:
        rows = gather.chosen_rows(keys, self.shape[:-1]) if keys else torch.tensor(0, device="cpu")
        parts = gather.gather_rows(self.offsets, self.indices, self.values, rows.flatten())
        return trusted_batch(*parts, rows.shape + self.shape[-1:])

    def _take_columns(self, key: Any) -> SparseBatch | Tensor:
        refuse_tracing("choosing columns")
        check_structure(self.offsets, self.indices, self.shape[-1])
        offsets, indices, entries, width = gather.chosen_entries(
            self.offsets, self.indices, key, self.shape[-1]
        )
        shape = self.shape[:-1] + (width or torch.Size([1]))
        taken = trusted_batch(offsets, indices, self.values[entries], shape)
        return taken if width else taken.to_dense()[..., 0]

    @never_entered_by_compiler
    def _is_coalesced(self) -> bool:
        """Whether each row's columns strictly ascend. It says no where that is slow to find out."""
        if not is_readable(self.indices):
            return False
        check_structure(self.offsets, self.indices, self.shape[-1])
        columns, ascends = array_of(self.indices), np.empty(self.nnz + 1, np.bool_)
        np.greater(columns[1:], columns[:-1], out=ascends[1:-1])
        ascends[array_of(self.offsets)] = True
        return bool(ascends.all())

    def _has_repeats(self) -> bool:
        if self._is_coalesced():
            return False
        positions = self._rows() * self.shape[-1] + self.indices
        return not (positions.diff() > 0).all() and len(positions.unique()) < self.nnz

    def _rows(self) -> Tensor:
        check_structure(self.offsets, self.indices, self.shape[-1])
        return row_of_each_entry(self.offsets, self.nnz)

    def _coordinates(self) -> list[Tensor]:
        return [*unflatten(self._rows(), self.shape[:-1]), self.indices]

    def _add_up(self, slots: Tensor, size: int, least: torch.dtype = torch.float32) -> Tensor:
        """Sums values by slot, in a type that neither overflows nor rounds on the way."""
        values = signed(self.values)
        if not values.is_floating_point():
            return add_up(values.long(), slots, size)
        wide = values.to(torch.promote_types(values.dtype, least))
        return add_up(wide, slots, size).to(values.dtype)


def trusted_batch(
    offsets: Tensor, indices: Tensor, values: Tensor, shape: torch.Size, borrows: bool = False
) -> SparseBatch:
    """A batch from parts that are already checked."""
    batch = object.__new__(SparseBatch)
    batch.offsets, batch.indices, batch.values, batch.shape = offsets, indices, values, shape
    batch._borrows = borrows
    return batch


@never_entered_by_compiler
def batch_of_csr(x: Any, copies: bool = False) -> SparseBatch | None:
    """SciPy's CSR matrix, if the kernels take it as it is. `as_batch` deals with the rest."""
    if type(x) not in _CSR_TYPES:
        return None
    arrays = x.indptr, x.indices, x.data
    try:
        rows, features = shape = x.shape
        if copies:
            offsets, indices, values = cpu_module.checked_copies(*arrays, rows, features)
        elif all(array.flags.carray for array in arrays):
            offsets, indices, values = map(torch.from_numpy, arrays)
            cpu_module.validate_all(offsets, indices, values, rows, features)
        else:
            return None
    except (AttributeError, BufferError, TypeError, ValueError):
        return None
    return trusted_batch(offsets, indices, values, torch.Size(shape), not copies)


def fixed_sizes(x: SparseBatch) -> tuple[int, ...]:
    """The shape, with -1 for a first dimension that the offsets determine and export may vary."""
    is_implied = len(x.shape) > 1 and math.prod(x.shape[1:-1]) > 0
    return (-1, *x.shape[1:]) if is_implied else tuple(x.shape)


def with_fixed_sizes(parts: Iterable[Tensor], sizes: tuple[int, ...]) -> SparseBatch:
    offsets, indices, values = parts
    if sizes[0] == -1 and isinstance(offsets, Tensor):  # a pytree's leaves may be anything
        sizes = ((offsets.shape[-1] - 1) // math.prod(sizes[1:-1]), *sizes[1:])
    borrows = may_borrow(offsets, indices, values)
    return trusted_batch(offsets, indices, values, torch.Size(sizes), borrows)


register_pytree_node(
    SparseBatch,
    lambda x: ([x.offsets, x.indices, x.values], fixed_sizes(x)),
    with_fixed_sizes,
    serialized_type_name="sparse_linear.SparseBatch",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
    flatten_with_keys_fn=lambda x: (
        [(GetAttrKey(name), getattr(x, name)) for name in PARTS],
        fixed_sizes(x),
    ),
)
