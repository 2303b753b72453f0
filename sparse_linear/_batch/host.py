"""Reading CPU tensors with NumPy, whose scans and sums by row are much quicker than PyTorch's.

Whatever goes into a batch must still be allocated by PyTorch. Memory that NumPy lends counts as
borrowed, and would be copied again at each use.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparse_linear._core.private import is_transforming, never_entered_by_compiler

_TYPE_CODES = {torch.float32: "f4", torch.float64: "f8", torch.int64: "i8"}


def is_readable(tensor: Tensor) -> bool:
    """Whether its numbers are at hand, and no compiler or transform must see what reads them."""
    if torch.compiler.is_compiling():
        return False
    return type(tensor) is Tensor and tensor.is_cpu and not is_transforming()


def array_of(tensor: Tensor) -> NDArray[Any]:
    """A view to read. `Tensor.numpy()` would mark the caller's memory as borrowed, for good."""
    return np.from_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor)


def new_vector(size: int, dtype: torch.dtype) -> tuple[Tensor, NDArray[Any]]:
    """An empty tensor, and a view through which to fill it. DLPack's may be read-only."""
    tensor = torch.empty(size, dtype=dtype, device="cpu")
    if size == 0:
        return tensor, np.empty(0, _TYPE_CODES[dtype])
    place = {"data": (tensor.data_ptr(), False), "shape": (size,), "typestr": _TYPE_CODES[dtype]}
    return tensor, np.asarray(SimpleNamespace(__array_interface__=place, owner=tensor))


@never_entered_by_compiler
def do_columns_ascend(offsets: Tensor, indices: Tensor) -> bool:
    """Strictly, within each row of a batch that has been checked."""
    columns = array_of(indices)
    ascends = np.empty(len(columns) + 1, np.bool_)
    np.greater(columns[1:], columns[:-1], out=ascends[1:-1])
    ascends[array_of(offsets)] = True
    return bool(ascends.all())
