"""What an export is for. No one set of operators is both right and fast on every runtime."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor


class Runtime(enum.Enum):
    PYTORCH = enum.auto()
    ONNX = enum.auto()
    MLIR = enum.auto()


# Dynamo can read a global, but not a context variable.
_chosen = Runtime.PYTORCH
_spare_rows = 0


@contextmanager
def exporting_for(runtime: Runtime) -> Iterator[None]:
    global _chosen, _spare_rows
    before, _chosen, _spare_rows = _chosen, runtime, 0
    try:
        yield
    finally:
        _chosen = before


def is_for(runtime: Runtime) -> bool:
    return _chosen is runtime


def zeros_to_scatter_into(like: Tensor, count: int) -> Tensor:
    """At least `count` rows like those of `like`.

    In IREE 3.14, two scatters into zeros of one size give wrong sums, as if they shared a buffer.
    So for it, each has a size of its own.
    """
    global _spare_rows
    if _chosen is Runtime.MLIR:
        _spare_rows += 4
        count += _spare_rows
    return like.new_zeros((count, *like.shape[1:]))
