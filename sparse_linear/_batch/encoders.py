"""From ids to one-hot and multi-hot batches."""

import math
import operator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.compiler import is_compiling

from sparse_linear._batch import traced
from sparse_linear._batch.bags import as_bags, packed_integers
from sparse_linear._batch.batch import SparseBatch, trusted_batch
from sparse_linear._batch.categories import MISSING, UNKNOWN, Categories, label_at
from sparse_linear._batch.columnar import columns_of
from sparse_linear._batch.dense import as_tensor, without_gaps
from sparse_linear._batch.memory import array_of, from_numpy, is_readable, new_indices
from sparse_linear._batch.vocabulary import Vocabulary
from sparse_linear._core.coordinates import offsets_of_lengths, unflatten
from sparse_linear._core.private import is_exporting, never_entered_by_compiler
from sparse_linear._core.validation import check_extent, check_real, checked_shape, refuse_tracing

Unknown: TypeAlias = Literal["error", "ignore"]

_ONE_VALUE_EACH = "values must be shaped like ids, with one value for each id"


def one_hot(
    ids: Any,
    num_classes: int | None = None,
    *,
    categories: Any = None,
    unknown: Unknown = "error",
    ignore_index: int = -1,
) -> SparseBatch:
    """A batch of shape `(..., classes)` with a one for each of `ids`, of shape `(...)`.

    Args:
        ids: a tensor, an array, a list, or a column of pandas, Polars or Arrow. A missing id gives
            an empty row. A categorical column is read by its labels, never by its codes.
        num_classes: the number of columns, if each id is the number of its own.
        categories: the label of each column, if the ids are labels such as strings. Give the list
            from training, and any later data lights the same columns. A Vocabulary is faster.
        unknown: whether an id that has no column raises (`"error"`) or gives no entry (`"ignore"`).
        ignore_index: an id that gives no entry, such as padding.

    Example:
        >>> sl.one_hot(["red", "blue"], categories=["blue", "green", "red"]).to_dense()
        tensor([[0., 0., 1.],
                [1., 0., 0.]])
    """
    if _is_in_a_graph(ids, categories):
        return _encode_in_graph(ids[..., None], None, num_classes, unknown, ignore_index)
    columns = _as_columns(ids, num_classes, categories, unknown, ignore_index)
    shape = checked_shape((*columns.numbers.shape, columns.classes))
    starts = torch.arange(columns.numbers.numel() + 1, device=columns.numbers.device)
    return _encode(columns, None, starts, shape, is_multi=False)


def multi_hot(
    ids: Any,
    num_classes: int | None = None,
    *,
    categories: Any = None,
    unknown: Unknown = "error",
    values: Any = None,
    ignore_index: int = -1,
) -> SparseBatch:
    """A batch of shape `(..., classes)` with a row for each bag of `ids`, of shape `(..., K)`.

    An id repeated in a bag adds up. The other arguments are those of `one_hot`.

    Args:
        ids: a tensor or an array, which may be masked; or bags of any lengths, as lists, a nested
            tensor, or a list column of pandas, Polars or Arrow. `None` is an empty bag.
        values: shaped like `ids`. They replace the ones, and get gradients.

    Example:
        >>> sl.multi_hot([[2, 0, 2], None], 3).to_dense()
        tensor([[1., 0., 2.],
                [0., 0., 0.]])
    """
    if _is_in_a_graph(ids, categories) and (values is None or isinstance(values, Tensor)):
        return _encode_in_graph(ids, values, num_classes, unknown, ignore_index)
    bags = as_bags(ids)
    columns = _as_columns(bags.items, num_classes, categories, unknown, ignore_index)
    shape, device = checked_shape((*bags.shape, columns.classes)), columns.numbers.device
    if values is not None:
        given = as_bags(values)
        if given.shape != bags.shape or not torch.equal(given.starts, bags.starts):
            raise ValueError(_ONE_VALUE_EACH)
        if isinstance(given.items, Tensor) and given.items.device != device:
            raise ValueError(f"values are on {given.items.device} but ids are on {device}")
        values = as_tensor(given.items, "values").to(device).flatten()
        check_real(values)
    return _encode(columns, values, bags.starts.to(device), shape, is_multi=True)


class _Columns(NamedTuple):
    """The column that each id asks for. One that is out of range is an error, unless left out."""

    numbers: Tensor
    present: Tensor | None
    ignored: int
    classes: int
    labels: Any = None  # those that the numbers stand for, if they were looked up

    def ids_and_kept(self) -> tuple[Tensor, Tensor]:
        """The numbers as one int64 vector, and which of them are not left out."""
        ids = self.numbers.flatten().long()
        kept = ids != self.ignored
        return ids, kept if self.present is None else kept & self.present.flatten()


def _as_columns(
    ids: Any, num_classes: int | None, categories: Any, unknown: str, ignore_index: int
) -> _Columns:
    if unknown not in ("error", "ignore"):
        raise ValueError(f"unknown must be 'error' or 'ignore', but is {unknown!r}")
    if isinstance(ids, Tensor):
        refuse_tracing("encoding ids")
    ignore_index = operator.index(ignore_index)
    if categories is not None:
        known = categories if isinstance(categories, Vocabulary) else Categories(categories)
        if num_classes is not None and num_classes != len(known):
            raise ValueError(
                f"num_classes is {num_classes}, but there are {len(known)} categories. "
                "Leave num_classes out."
            )
        places = from_numpy(known._places_of(ids, ignore_index))
        places = places.to(ids.device) if isinstance(ids, Tensor) else places
        present = places != UNKNOWN if unknown == "ignore" else None
        return _Columns(places, present, MISSING, len(known), labels=ids)

    if num_classes is None:
        raise TypeError("give num_classes, or else categories, the list of labels from training")
    (count,) = checked_shape([num_classes])
    numbers, present = _as_ids(ids, unknown)
    if unknown == "ignore":
        has_column = (numbers >= 0) & (numbers < count)
        present = has_column if present is None else has_column & present
    return _Columns(numbers, present, ignore_index, count)


def _encode(
    columns: _Columns, values: Tensor | None, starts: Tensor, shape: torch.Size, *, is_multi: bool
) -> SparseBatch:
    found = _entries_in_numpy(columns, starts, is_multi) if is_readable(columns.numbers) else None
    if found is None:
        ids, kept = columns.ids_and_kept()
        is_bad = kept & ((ids < 0) | (ids >= columns.classes))
        if is_bad.any():
            at = is_bad.nonzero()[0]
            row = torch.searchsorted(starts, at, right=True) - 1
            place = unflatten(row, shape[:-1]) + [at - starts[row]] * is_multi
            raise _no_column_error(columns, int(at), [int(i) for i in place])
        found = offsets_of_lengths(kept)[starts], ids[kept], kept
    offsets, indices, chosen = found
    check_extent(indices.shape[0], "stored entries")
    if values is None:
        values = torch.ones(indices.shape[0], device=indices.device)
    else:
        values = values.clone() if chosen is None else values[chosen]
    return trusted_batch(offsets, indices, values, shape)


def _is_in_a_graph(ids: Any, categories: Any) -> bool:
    """Anything but a tensor of column numbers breaks a compiled graph, and is encoded as usual."""
    if not (is_compiling() and isinstance(ids, Tensor)):
        return False
    is_plain = categories is None and not ids.is_nested
    if is_exporting() and not is_plain:
        raise TypeError(
            "an exported model can encode only a plain tensor of column numbers. Look up any "
            "categories before the model, and pad uneven bags with ignore_index."
        )
    return is_plain


def _encode_in_graph(
    bags: Tensor, values: Tensor | None, num_classes: int | None, unknown: str, ignore_index: int
) -> SparseBatch:
    if bags.dim() == 0:
        raise TypeError("expected bags, of shape (..., K), but got a single id. See sl.one_hot.")
    columns = _as_columns(bags, num_classes, None, unknown, ignore_index)
    if values is None:
        values = torch.ones(bags.shape, device=bags.device)
    elif values.shape != bags.shape:
        raise ValueError(_ONE_VALUE_EACH)
    check_real(values)
    ids, kept = columns.ids_and_kept()
    shape = torch.Size((*bags.shape[:-1], columns.classes))
    starts = torch.arange(math.prod(shape[:-1]) + 1, device=ids.device) * bags.shape[-1]
    parts = traced.kept_entries(starts, ids, values.flatten(), kept)
    return trusted_batch(*traced.checked(*parts, columns.classes), shape)


def _no_column_error(columns: _Columns, at: int, place: list[int]) -> Exception:
    if columns.labels is not None:
        return ValueError(
            f"id {label_at(columns.labels, at)!r} at position {place} is not among the "
            f"{columns.classes} categories. Pass unknown='ignore' to give it no entry."
        )
    return IndexError(
        f"id {int(columns.numbers.flatten()[at])} at position {place} is outside "
        f"[0, {columns.classes}). Raise num_classes, or pass unknown='ignore' to give it no entry."
    )


@never_entered_by_compiler
def _entries_in_numpy(
    columns: _Columns, starts: Tensor, is_multi: bool
) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Offsets, indices, and which ids were kept unless all were. None if one is out of range."""
    ids, present, classes = array_of(columns.numbers.flatten()), columns.present, columns.classes
    if present is None and not 0 <= columns.ignored < classes and _are_in_range(ids, classes):
        check_extent(len(ids), "stored entries")
        indices, numbers = new_indices(len(ids))
        numbers[:] = ids
        return starts, indices, None

    kept = ids != columns.ignored
    if present is not None:
        kept &= array_of(present.flatten().view(torch.uint8)).view(np.bool_)
    (entries,) = kept.nonzero()
    indices, numbers = new_indices(len(entries))
    ids.astype(np.int64, copy=False).take(entries, out=numbers, mode="clip")  # "raise" buffers
    if not _are_in_range(numbers, classes):
        return None
    offsets, ends = new_indices(starts.shape[0])
    if is_multi:
        ends[:] = entries.searchsorted(array_of(starts))
    else:  # a row for each id, which is too many to search for
        ends[0], ends[1:] = 0, kept
        offsets.cumsum_(0)
    return offsets, indices, torch.from_numpy(entries)


def _are_in_range(ids: NDArray[Any], classes: int) -> bool:
    unsigned = ids.view(f"u{ids.itemsize}")  # so that a negative id is a large one
    # Padding mostly shows early, which saves a pass over the rest.
    blocks = (unsigned[at : at + 2**18] for at in range(0, len(ids), 2**18))
    return all(int(block.max()) < classes for block in blocks)


def _as_ids(ids: Any, unknown: str) -> tuple[Tensor, Tensor | None]:
    """As int32 or int64, and which are present if any may be missing."""
    present = None
    if not isinstance(ids, Tensor):
        if type(ids) is list and (packed := packed_integers([ids])) is not None:
            ids = packed
        if columns := columns_of(ids):
            read = [_as_ids(column, unknown) for _, column in columns]
            masks = [torch.ones_like(n, dtype=torch.bool) if m is None else m for n, m in read]
            return torch.column_stack([n for n, _ in read]), torch.column_stack(masks)
        ids, gaps = without_gaps(ids, "ids")
        present = None if gaps is None else from_numpy(np.asarray(~gaps))
        ids = as_tensor(ids, "ids", "If they are labels, pass categories=[...].")
    if (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool) and ids.numel() > 0:
        advice = "Cast them to int64, or in pandas to 'Int64', which allows missing values."
        if ids.dim() > 0 and not is_compiling() and ((ids == 0) | (ids == 1)).all():
            advice = "They look one-hot already: pass them to the layer, or to sl.as_batch."
        raise TypeError(f"ids must be integers, but are {ids.dtype}. {advice}")
    if ids.dtype == torch.uint64 and unknown == "error":
        if is_exporting():
            raise TypeError("an export cannot check uint64 ids, so give it int64 ones")
        if (ids.long() < 0).any():
            raise IndexError("an id is 2^63 or more. Map such labels to ids with sl.hash_ids.")
    return ids if ids.dtype == torch.int32 else ids.long(), present
