from collections.abc import Callable

from torch import Tensor

class MalformedBatch(ValueError): ...

class Block:
    def __init__(self, bytes: int, zeroed: bool, threads: int, /) -> None: ...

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
def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def advise_huge_pages(tensor: Tensor, /) -> None: ...
def release_threads() -> None: ...
