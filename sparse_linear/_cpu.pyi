from collections.abc import Callable

from torch import Tensor

from sparse_linear._backends.arguments import Rule, Trained

class MalformedBatch(ValueError): ...

class Block:
    def __init__(self, bytes: int, zeroed: bool, threads: int, /) -> None: ...

class History:
    def __init__(self, is_adam: bool, /) -> None: ...
    def record(self, rule: Rule, /) -> bool: ...
    @property
    def steps(self) -> int: ...

def validate(offsets: Tensor, indices: Tensor, features: int, threads: int, /) -> None: ...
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
def weight_gradient(
    offsets: Tensor,
    indices: Tensor,
    values: Tensor,
    features: int,
    upstream: Tensor,
    out: Tensor,
    alpha: float,
    threads: int,
    /,
) -> None: ...
def sparse_weight_gradient(
    offsets: Tensor,
    indices: Tensor,
    values: Tensor,
    features: int,
    upstream: Tensor,
    allocate: Callable[[int], tuple[Tensor, Tensor]],
    alpha: float,
    threads: int,
    /,
) -> tuple[Tensor, Tensor]: ...
def values_gradient(
    offsets: Tensor,
    indices: Tensor,
    upstream: Tensor,
    weight: Tensor,
    out: Tensor,
    alpha: float,
    threads: int,
    /,
) -> None: ...
def bias_gradient(upstream: Tensor, out: Tensor, beta: float, threads: int, /) -> None: ...
def gather_rows(
    offsets: Tensor,
    indices: Tensor,
    values: Tensor,
    rows: Tensor,
    out_offsets: Tensor,
    allocate: Callable[[int], tuple[Tensor, Tensor]],
    /,
) -> tuple[Tensor, Tensor]: ...
def increment(counter: Tensor, /) -> float: ...
def is_ascending(columns: Tensor, rows: int, /) -> bool: ...
def update(
    trained: Trained, columns: Tensor, rows: Tensor, rule: Rule, every_row: bool, threads: int, /
) -> None: ...
def catch_up(
    trained: Trained,
    indices: Tensor | None,
    stamps: Tensor,
    drifts: Tensor,
    steps: int,
    mark: int,
    threads: int,
    /,
) -> None: ...
def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def advise_huge_pages(tensor: Tensor, /) -> None: ...
def release_threads() -> None: ...
