"""The private names of DistributedDataParallel and DTensor that this package needs.

They end when a module can tell the reducer that a gradient is sparse, and when a DTensor can be
made around a given tensor. PyTorch 2.13 has neither. The reducer's own are beside their callers.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sparse_linear._core.private import backward_pass_id


def is_in_backward() -> bool:
    return backward_pass_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it when the backward pass in progress has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def on_reaching(out: Any, callback: Callable[[], None]) -> None:
    """Calls it when a backward pass reaches any tensor within a model's output."""
    for tensor in torch.nn.parallel.distributed._find_tensors(out):
        if tensor.grad_fn is not None:
            tensor.register_hook(lambda _: callback())


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # it is slow to import
    return module is not None and isinstance(tensor, module.DTensor)


def local_tensor(dtensor: Any) -> Tensor:
    """The very tensor that it holds. `to_local()` gives a view."""
    return dtensor._local_tensor  # type: ignore[no-any-return]


def dtensor_around(local: Tensor, mesh: Any, placements: Any, shape: tuple[int, ...]) -> Tensor:
    """One that holds `local` itself, where `DTensor.from_local` would hold a view."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(torch.Size(shape), torch.empty(shape, device="meta").stride(), local.dtype)
    return DTensor(local, DTensorSpec(mesh, placements, meta), requires_grad=False)


def as_parameter(dtensor: Any) -> torch.nn.Parameter:
    """`nn.Parameter` would detach it, and DTensor's cache may then give it another, equal, mesh."""
    dtensor._is_param = True
    return dtensor  # type: ignore[no-any-return]


@contextmanager
def leaving_alone(module: torch.nn.Module, parameters: set[Tensor]) -> Iterator[None]:
    """For the wrapper's constructor, which then neither broadcasts nor averages these."""
    key, attributes = "_ddp_params_and_buffers_to_ignore", vars(module)
    before = {key: attributes[key]} if key in attributes else {}
    names = [name for name, parameter in module.named_parameters() if parameter in parameters]
    # The reducer puts a dot before the names of the outermost module's own parameters.
    attributes[key] = [*getattr(module, key, ()), *names, *(f".{name}" for name in names)]
    try:
        yield
    finally:
        del attributes[key]
        attributes.update(before)
