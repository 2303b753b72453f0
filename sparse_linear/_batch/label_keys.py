"""Whole columns of strings or integers as pairs of 64-bit words, without a loop in Python."""

import ctypes
import functools
import re
import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparse_linear._batch.columnar import is_arrow, is_polars, items_and_gaps, out_of_pandas
from sparse_linear._batch.dense import is_column, is_missing, without_gaps
from sparse_linear._batch.memory import from_numpy
from sparse_linear._core.native import HAS_KERNELS, cpu_module

_POLARS_TEXT = {"String": str, "Categorical": str, "Enum": str, "Binary": bytes}
_ARROW_TEXT = re.compile(r"(?:large_|fixed_size_)?(string|binary)(_view|\[\d+\])?")


class Keys(NamedTuple):
    """Of a string, its MurmurHash3_x64_128. Of an integer, its bits and whether it is negative."""

    words: NDArray[np.int64]  # (labels, 2)
    gaps: NDArray[np.bool_] | None
    shape: tuple[int, ...]
    kind: type  # int, str or bytes


def keys_of(data: Any, seed: int = 0) -> Keys | None:
    """None unless the labels are plainly all integers or all strings, apart from gaps."""
    if type(data) in (list, tuple):
        return _of_list(data if type(data) is list else list(data), None, (len(data),), seed)
    if type(data) is np.ndarray:
        return _of_array(data, None, seed)
    data, gaps = out_of_pandas(data), None
    if is_polars(data) and (keys := _of_polars_text(data, seed)):
        return keys
    if is_arrow(data) and (keys := _of_arrow_text(data, seed)):
        return keys
    if isinstance(data, Tensor):
        data = data.numpy(force=True) if not data.is_floating_point() else None
    elif is_arrow(data) or is_polars(data):
        data, gaps = items_and_gaps(data)
    elif is_column(data) and (data.dtype.kind == "O" or isinstance(data.dtype, np.dtype)):
        data = np.asarray(getattr(data, "array", data))
    elif is_column(data) or isinstance(data, np.ma.MaskedArray):
        data, gaps = without_gaps(data, "labels") if data.dtype.kind in "iu" else (None, None)
        data = np.asarray(data)
    return _of_array(data, gaps, seed) if isinstance(data, np.ndarray) else None


def _of_array(data: NDArray[Any], gaps: Any, seed: int) -> Keys | None:
    if data.dtype.kind in "iu":
        return Keys(_of_integers(data.ravel()), gaps, data.shape, int)
    is_text = data.dtype.kind in "OUT"
    return _of_list(data.ravel().tolist(), gaps, data.shape, seed) if is_text else None


def _of_integers(integers: NDArray[Any]) -> NDArray[np.int64]:
    words = np.empty((len(integers), 2), np.int64)
    words[:, 0], words[:, 1] = integers, integers < 0
    return words


def _of_list(labels: list[Any], gaps: Any, shape: tuple[int, ...], seed: int) -> Keys | None:
    words = np.empty((len(labels), 2), np.int64)
    if HAS_KERNELS and cpu_module.hash_strings(_murmur(), labels, seed, torch.from_numpy(words)):
        return Keys(words, gaps, shape, str)
    if gaps is not None:
        return None
    if (types := {*map(type, labels)}) == {int}:
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(labels) and max(labels) <= np.iinfo(dtype).max:
                return Keys(_of_integers(np.array(labels, dtype)), None, shape, int)
    elif str in types and (missing := np.fromiter(map(is_missing, labels), np.bool_)).any():
        filled = ["" if is_gap else label for label, is_gap in zip(labels, missing, strict=True)]
        return _of_list(filled, missing, shape, seed)
    return None


def _of_polars_text(data: Any, seed: int) -> Keys | None:
    if (kind := _POLARS_TEXT.get(str(data.dtype.base_type()))) is None:
        return None
    gaps = data.is_null().to_numpy() if data.null_count() else None
    if kind is str:
        data = data.cast(str)
        letters = data.str.join("").cast(bytes).item()
    else:
        letters = b"".join(data.drop_nulls().to_list())
    ends = data.cast(bytes).bin.size().fill_null(0).to_numpy().cumsum(dtype=np.int64)
    return Keys(hash_packed(np.pad(ends, (1, 0)), letters, seed), gaps, (len(data),), kind)


def _of_arrow_text(data: Any, seed: int) -> Keys | None:
    found = _ARROW_TEXT.fullmatch(str(getattr(data.type, "value_type", data.type)))
    if found is None or len(data) == 0:
        return None
    arrow, kind = sys.modules["pyarrow"], str if found[1] == "string" else bytes
    try:
        data = data.cast(arrow.large_string() if kind is str else arrow.large_binary())
    except NotImplementedError:
        return None
    data = data.combine_chunks() if hasattr(data, "chunks") else data
    _, offsets, letters = data.buffers()
    gaps = np.asarray(data.is_null()) if data.null_count else None
    offsets = np.frombuffer(offsets, np.int64, len(data) + 1, 8 * data.offset)
    return Keys(hash_packed(offsets, letters or b"", seed), gaps, (len(data),), kind)


def hash_packed(offsets: NDArray[np.int64], letters: Any, seed: int) -> NDArray[np.int64]:
    words, letters = np.empty((len(offsets) - 1, 2), np.int64), np.frombuffer(letters, np.int8)
    if HAS_KERNELS:
        arrays = from_numpy(offsets), from_numpy(letters)
        cpu_module.hash_bytes(_murmur(), *arrays, seed, torch.from_numpy(words))
        return words
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = b"void (void const *, int, uint32_t, void *)"
    address = address_in(("PyCapsule_GetPointer", ctypes.pythonapi))(_murmur(), signature)
    arguments = (ctypes.c_char_p, ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p)
    hash_one = ctypes.CFUNCTYPE(None, *arguments)(address)
    for out, start, end in zip(words, offsets, offsets[1:], strict=False):
        hash_one(letters[start:end].tobytes(), end - start, seed, out.ctypes.data)
    return words


@functools.cache
def _murmur() -> Any:
    """The package's interface for compiled code."""
    from murmurhash import mrmr

    return mrmr.__pyx_capi__["hash128_x64"]
