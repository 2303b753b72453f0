"""What differs between devices: where results get their memory, and how a kernel is started."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from sparse_linear._compat import current_stream_handle
from sparse_linear._native import cpu_module

HUGE_PAGES_FROM = 4 << 20
_REUSED_FROM = 256 << 10


class Device(Protocol):
    module: Any  # the native module, whose operations csrc/bindings/operations.h defines

    def new_result(self, like: Tensor, shape: tuple[int, ...]) -> Tensor: ...

    def new_gradient(self, like: Tensor, rows: int, width: int) -> Tensor: ...

    def new_dense_gradient(self, like: Tensor, rows: int, width: int) -> Tensor: ...

    def run(self, kernel: Callable[..., Any], *arguments: object) -> Any: ...


class Cpu:
    module: Any = cpu_module

    def new_result(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return on_huge_pages(like.new_empty(shape))

    def new_gradient(self, like: Tensor, rows: int, width: int) -> Tensor:
        """A training loop frees and needs one on every step, so large ones are reused."""
        size = rows * width * like.element_size()
        if size < _REUSED_FROM:
            return like.new_empty(rows, width)
        return torch.frombuffer(cpu_module.Block(size), dtype=like.dtype).resize_(rows, width)

    new_dense_gradient = new_gradient  # its kernel writes the zeros too

    def run(self, kernel: Callable[..., Any], *arguments: object) -> Any:
        return kernel(*arguments, torch.get_num_threads())


class Gpu:
    """Kernels get PyTorch's memory and current stream. Only `sparse_weight_gradient` waits."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self.module, self.device = module, device

    def new_result(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return like.new_empty(shape)

    def new_gradient(self, like: Tensor, rows: int, width: int) -> Tensor:
        return self.new_result(like, (rows, width))

    def new_dense_gradient(self, like: Tensor, rows: int, width: int) -> Tensor:
        return like.new_zeros(rows, width)

    def new_workspace(self, words: int) -> Tensor:
        return torch.empty(words, dtype=torch.int32, device=self.device)

    def run(self, kernel: Callable[..., Any], *arguments: object) -> Any:
        index = self.device.index
        place = (index, current_stream_handle(index), self.new_workspace)
        if torch.cuda.current_device() == index:
            return kernel(*arguments, place)
        with torch.cuda.device(index):
            return kernel(*arguments, place)


def on_huge_pages(unwritten: Tensor) -> Tensor:
    """Asks for huge pages under a new CPU tensor, which spares it most page faults."""
    if unwritten.nbytes >= HUGE_PAGES_FROM:
        cpu_module.advise_huge_pages(unwritten)
    return unwritten
