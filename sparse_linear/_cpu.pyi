# The functions that Python calls by name. NativeBackend reaches the rest through its device.
from collections.abc import Callable
from typing import Any

from torch import Tensor

from sparse_linear._backends.arguments import Rule, WeightAndMoments

class MalformedBatch(ValueError): ...

class Block:
    def __init__(self, bytes: int, /) -> None: ...

class History:
    def record(self, rule: Rule, /) -> bool: ...
    @property
    def steps(self) -> int: ...

def validate(offsets: Tensor, indices: Tensor, features: int, threads: int, /) -> None: ...
def validate_all(
    offsets: Tensor, indices: Tensor, values: Tensor, rows: int, features: int, threads: int, /
) -> None: ...
def forward(
    offsets: Tensor,
    indices: Tensor,
    values: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    alpha: float,
    beta: float,
    threads: int,
    /,
) -> None: ...
def dropout_factors(out: Tensor, p: float, seed: int, threads: int, /) -> None: ...
def gather_rows(
    offsets: Tensor,
    indices: Tensor,
    values: Tensor,
    rows: Tensor,
    out_offsets: Tensor,
    allocate: Callable[[int], tuple[Tensor, Tensor]],
    /,
) -> tuple[Tensor, Tensor]: ...
def check_update(
    tensors: WeightAndMoments,
    row_ids: Tensor | None,
    values: Tensor,
    is_rowwise: bool,
    counter: Tensor | None,
    /,
) -> None: ...
def is_ascending(row_ids: Tensor, rows: int, /) -> bool: ...

methods: list[str]

def pin_strategy(
    method: int | None, is_parallel: bool | None, streams: bool | None, reach: int | None, /
) -> None: ...
def measure_strategies() -> None: ...
def chosen_strategies() -> list[tuple[Any, ...]]: ...
def allow_instruction_sets(newest: str, /) -> None: ...
def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def advise_huge_pages(tensor: Tensor, /) -> None: ...
def use_thread_pool(parallel_for: int, /) -> None: ...
