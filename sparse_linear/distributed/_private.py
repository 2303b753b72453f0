"""The private names of DistributedDataParallel and DTensor that this package needs.

They end when a module can tell the reducer that a gradient is sparse, and when a DTensor can be
made around a given tensor. PyTorch 2.13 has neither.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

# Every tensor in a model's output, as DistributedDataParallel finds them.
tensors_within = torch.nn.parallel.distributed._find_tensors


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it when the backward pass in progress has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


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


class DataParallelWithSparse(DistributedDataParallel):
    """Tells the reducer of more sparse gradients than nn.Embedding's, which are all it expects."""

    def sparse_parameters(self) -> set[Tensor]:
        raise NotImplementedError

    def _before_reducer(self) -> None:
        """The arguments have been read, and nothing has been sent."""
        raise NotImplementedError

    @staticmethod
    @contextmanager
    def _leaving_alone(module: torch.nn.Module, parameters: set[Tensor]) -> Iterator[None]:
        """For the constructor, which then neither broadcasts nor averages these."""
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

    def _use_a_group_of_its_own(self) -> None:
        group, dist = self.process_group, torch.distributed
        self.process_group = dist.new_group(
            dist.get_process_group_ranks(group),
            group._get_backend(self.device).options._timeout,
            dist.get_backend(group),
            use_local_synchronization=True,
        )

    def _build_params_for_reducer(self) -> tuple[list[Tensor], list[bool]]:
        self._before_reducer()
        parameters, are_sparse = super()._build_params_for_reducer()  # type: ignore[no-untyped-call]
        ours = self.sparse_parameters()
        return parameters, [
            is_sparse or p in ours for p, is_sparse in zip(parameters, are_sparse, strict=True)
        ]
