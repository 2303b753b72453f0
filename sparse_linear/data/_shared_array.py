"""Arrays that worker processes share, however they are started."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sparse_linear._batch.memory import from_numpy


class SharedArray:
    """A tensor, which PyTorch sends to workers in shared memory, unless they can map its file."""

    def __init__(self, tensor: Tensor, source: object = None) -> None:
        self.tensor = tensor
        is_view = isinstance(source, np.ndarray) and source.ctypes.data == tensor.data_ptr()
        self._place = _place_in_file(source) if is_view else None  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return (SharedArray, (self.tensor,)) if self._place is None else (_map, self._place)


def _place_in_file(array: NDArray[Any]) -> tuple[Any, ...] | None:
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap)):
        return None
    if whole.filename is None or whole.mode == "c" or array.size == 0:  # "c" keeps changes private
        return None
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    return whole.filename, array.dtype, offset, array.shape


def _map(path: str, dtype: np.dtype[Any], offset: int, shape: tuple[int, ...]) -> SharedArray:
    array = np.memmap(path, dtype, "r", offset, shape)
    return SharedArray(from_numpy(array), array)
