"""What an export is for. No one set of operators is both right and fast on every runtime."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager


class Runtime(enum.Enum):
    PYTORCH = enum.auto()
    ONNX = enum.auto()
    MLIR = enum.auto()


# Dynamo can read a global, but not a context variable.
_chosen = Runtime.PYTORCH


@contextmanager
def exporting_for(runtime: Runtime) -> Iterator[None]:
    global _chosen
    before, _chosen = _chosen, runtime
    try:
        yield
    finally:
        _chosen = before


def is_for(runtime: Runtime) -> bool:
    return _chosen is runtime
