"""From labels to ids by their hash, and the shapes that any such mapping keeps."""

import itertools
import numbers
import operator
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparse_linear._batch.bags import as_bags, is_bag
from sparse_linear._batch.categories import MISSING
from sparse_linear._batch.columnar import columns_of, is_columnar, lists_in
from sparse_linear._batch.dense import is_column, is_missing
from sparse_linear._batch.label_keys import Keys, hash_packed, keys_of
from sparse_linear._batch.labels import as_labels
from sparse_linear._core.private import not_compiled
from sparse_linear._core.validation import refuse_tracing


def hash_ids(labels: Any, num_buckets: int, *, seed: int = 0) -> Tensor:
    """Int64 ids in `[0, num_buckets)`, in the shape of the labels. A missing label gives -1.

    An id is the first 64 bits of MurmurHash3_x64_128, unsigned, modulo `num_buckets`. That is taken
    of a string's UTF-8, or of an integer's 8 little-endian bytes, and will never change.

    Args:
        labels: strings, bytes or integers of up to 64 bits, in any form that `one_hot` or
            `multi_hot` takes. Bags of uneven lengths give a nested tensor.
        num_buckets: the number of ids, such as the size of a table.
        seed: from 0 to 2^32 - 1. Give each field its own, if several share a table.

    Example:
        >>> sl.hash_ids(["cat", "dog", "cat"], 1000).tolist()
        [70, 793, 70]
    """
    if not 0 < operator.index(num_buckets) < 2**63:
        raise ValueError(f"num_buckets must be from 1 to 2^63 - 1, but is {num_buckets}")
    if not 0 <= operator.index(seed) < 2**32:
        raise ValueError(f"seed must be from 0 to 2^32 - 1, but is {seed}")
    return ids_like(labels, lambda column: _hashed(column, int(num_buckets), int(seed)))


def _hashed(column: Any, count: int, seed: int) -> NDArray[np.int64]:
    keys = keys_of(column, seed) or encoded_keys(as_labels(column), bytes_of, seed)
    return buckets_of(keys, count, seed)


def encoded_keys(labels: NDArray[Any], encode: Callable[[Any], bytes], seed: int = 0) -> Keys:
    gaps = np.fromiter(map(is_missing, labels.flat), np.bool_, labels.size)
    parts = [*map(encode, np.where(gaps, np.array(b"", object), labels.ravel()))]
    offsets = np.cumsum([0, *map(len, parts)], dtype=np.int64)
    return Keys(hash_packed(offsets, b"".join(parts), seed), gaps, labels.shape, bytes)


def buckets_of(keys: Keys, count: int, seed: int = 0) -> NDArray[np.int64]:
    hashes = keys.words
    if keys.kind is int:
        hashes = hash_packed(np.arange(len(hashes) + 1) * 8, hashes[:, 0].astype("<i8"), seed)
    ids = (hashes.view(np.uint64)[:, 0] % np.uint64(count)).view(np.int64)
    if keys.gaps is not None:
        ids[keys.gaps.ravel()] = MISSING
    return ids.reshape(keys.shape)


def bytes_of(label: object) -> bytes:
    if isinstance(label, str | bytes):
        return label.encode("utf-8", "surrogatepass") if isinstance(label, str) else label
    if not isinstance(label, numbers.Integral | np.bool_):
        raise TypeError(
            f"only strings, bytes and integers can be hashed, but got {label!r}. In pandas, store "
            "integers with gaps as 'Int64'. Cast anything else to strings."
        )
    if not -(2**63) <= int(label) < 2**64:
        raise ValueError(f"{label} does not fit in 64 bits. Pass such labels as strings.")
    return (int(label) % 2**64).to_bytes(8, "little")


def ids_like(data: Any, ids_of: Callable[[Any], NDArray[np.int64]]) -> Tensor:
    """`ids_of` takes labels of one rectangular shape. This deals with frames and bags."""
    if torch.compiler.is_compiling():
        return _outside_the_graph(data, ids_of)
    if type(data) in (list, np.ndarray) and not holds_bags(data):
        return torch.from_numpy(ids_of(data))
    return _ids_like(data, ids_of)


def _ids_like(data: Any, ids_of: Callable[[Any], NDArray[np.int64]]) -> Tensor:
    if isinstance(data, Tensor):
        refuse_tracing("mapping labels to ids")
    device = data.device if isinstance(data, Tensor) else "cpu"
    if columns := columns_of(data):
        return torch.from_numpy(np.column_stack([ids_of(column) for _, column in columns]))
    if not holds_bags(data):
        return torch.from_numpy(np.asarray(ids_of(data))).to(device)
    items, shape, starts = as_bags(data)
    ids, lengths = torch.from_numpy(ids_of(items)).flatten(), starts.diff()
    longest = int(lengths.max()) if len(lengths) else 0
    # A column's type does not show whether its bags are even, and the result's must not vary.
    may_vary = is_column(data) or is_columnar(data) or isinstance(data, Tensor)
    if len(shape) == 1 and (may_vary or (lengths != longest).any()):
        shortest = int(lengths.min()) if len(lengths) else 0
        return torch.nested.nested_tensor_from_jagged(
            ids.to(device), starts.to(device), min_seqlen=shortest, max_seqlen=longest
        )
    padded = ids.new_full((len(lengths), longest), MISSING)
    padded[torch.arange(longest, device="cpu") < lengths[:, None]] = ids
    return padded.view(*shape, longest).to(device)


_outside_the_graph = not_compiled(_ids_like)


def holds_bags(data: Any) -> bool:
    if type(data) is np.ndarray and not (data.dtype.kind == "O" and data.ndim == 1):
        return False
    if type(data) in (list, np.ndarray) and len(data) > 0 and type(data[0]) in (str, int):
        return False
    if isinstance(data, Set | Mapping):
        raise TypeError(
            f"labels must come in an order, but are a {type(data).__name__}. Pass sorted(labels), "
            "or for a dict of ids, sorted(d, key=d.get)."
        )
    if isinstance(data, Tensor):
        return data.is_nested
    if lists_in(data) is not None:
        return True
    has_objects = str(getattr(data, "dtype", "")).lower() == "object" and len(data.shape) == 1
    if not (has_objects or isinstance(data, list | tuple)):
        return False
    return is_bag(next(itertools.filterfalse(is_missing, data), None))
