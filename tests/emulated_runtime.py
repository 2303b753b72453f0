"""Has the package take the CPU for a GPU, with streams, graphs and a count of what a step costs.

Memory counts as the device's once a kernel has been given it, or it was computed from such memory.
"""

import contextlib
import ctypes
import dataclasses
import functools
import weakref

import emulation
import torch
from emulated_graph import Graph, storages_in
from torch.utils._python_dispatch import TorchDispatchMode

from sparse_linear._core import kernels, streams
from sparse_linear._core.native import cpu_module
from sparse_linear._core.private import backward_pass_id
from sparse_linear._gpu import graphs

aten = torch.ops.aten
SIZED_BY_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
HOST_READERS = ("is_ascending", "validate")


@dataclasses.dataclass
class Counts:
    launches: int = 0  # ours, with each call of CUB as one
    waits: int = 0
    allocations: int = 0


@dataclasses.dataclass
class Memory:
    stream: "Stream"  # where it was first seen
    is_on_device: bool = False
    recorded: set = dataclasses.field(default_factory=set)


class Stream:
    def __init__(self, runtime):
        self.runtime, self.waited_for = runtime, []

    def wait_stream(self, other):
        self.waited_for.append(other)

    def synchronize(self):
        self.runtime.wait("synchronize()")


class Runtime:
    device = torch.device("cpu")

    def __init__(self, monkeypatch):
        self.stream, self.graph, self.counts = Stream(self), None, Counts()
        self.memory, self.allocated = weakref.WeakKeyDictionary(), []
        self.unrecorded = weakref.WeakSet()  # used on a second stream, without record_stream
        self.queue = ctypes.CDLL(emulation.module("_cuda").__file__)

        monkeypatch.setitem(kernels.by_device, self.device, WatchedGpu(self))
        monkeypatch.setattr("sparse_linear.optim._optimizer.before_step", hooks := [])
        monkeypatch.setattr(graphs, "before_step", hooks)
        graphs.watch_steps()
        monkeypatch.setattr(streams, "is_on_gpu", lambda tensor: tensor.is_cpu)
        monkeypatch.setattr(streams, "is_capturing", lambda: self.graph is not None)
        monkeypatch.setattr(WatchedGpu, "capture_id", lambda _: id(self.graph))
        monkeypatch.setattr(streams, "current_stream", lambda tensor: self.stream)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.clone())
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *given: self.record(*given))
        readers = [(torch.Tensor, "tolist"), *((cpu_module, name) for name in HOST_READERS)]
        for owner, name in readers:
            monkeypatch.setattr(owner, name, self.reading_on_host(name, getattr(owner, name)))

    def memory_of(self, storage):
        return self.memory.setdefault(storage, Memory(self.stream))

    def is_on_device(self, tree):
        return any(self.memory_of(storage).is_on_device for storage in storages_in(tree))

    def record(self, tensor, stream):
        self.memory_of(tensor.untyped_storage()).recorded.add(stream)

    def wait(self, cause):
        if self.graph is not None:
            raise RuntimeError(f"CUDA error: {cause} is not permitted when stream is capturing")
        self.counts.waits += 1

    def reading_on_host(self, name, function):
        def read(*arguments):
            if self.is_on_device(arguments):
                self.wait(name)
            return function(*arguments)

        return read

    def give_to_kernel(self, arguments):
        storages = storages_in(arguments)
        for storage in storages:
            memory = self.memory_of(storage)
            memory.is_on_device = True
            if self.stream not in (memory.stream, *memory.recorded):
                self.unrecorded.add(storage)
        if self.graph is not None:
            self.graph.will_use(storages)

    @contextlib.contextmanager
    def counting(self):
        counts = self.counts = Counts()
        self.allocated, launches = [], self.queue.emulator_launches()
        with Watcher(self):
            yield counts
        counts.launches = self.queue.emulator_launches() - launches
        counts.allocations = sum(memory.is_on_device for memory in self.allocated)
        self.counts = Counts()

    @contextlib.contextmanager
    def side_stream(self):
        before, self.stream = self.stream, Stream(self)
        try:
            yield self.stream
        finally:
            self.stream = before

    @contextlib.contextmanager
    def capture(self):
        graph = self.graph = Graph()
        self.queue.emulator_set_recording(True)
        try:
            with self.side_stream(), Watcher(self):
                yield graph
        finally:
            self.queue.emulator_set_recording(False)
            self.graph = None
            graph.end()


class WatchedGpu(emulation.EmulatedGpu):
    def __init__(self, runtime):
        super().__init__()
        self.runtime = runtime

    def new_workspace(self, words):
        self.runtime.give_to_kernel(workspace := super().new_workspace(words))
        return workspace

    def launch(self, kernel, *arguments):
        runtime, queue = self.runtime, self.runtime.queue
        # A tensor with no dimension is a count of steps, which stays on the host.
        runtime.give_to_kernel([given for given in arguments if getattr(given, "ndim", 1) > 0])
        first = queue.emulator_recorded()
        result = super().launch(kernel, *arguments)
        runtime.give_to_kernel(result)
        for number in range(first, queue.emulator_recorded()):
            runtime.graph.add(functools.partial(queue.emulator_replay, number))
        return result


class Watcher(TorchDispatchMode):
    """Sees PyTorch's share of the work."""

    def __init__(self, runtime):
        super().__init__()
        self.runtime = runtime

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        runtime, graph, kwargs = self.runtime, self.runtime.graph, kwargs or {}
        if any(hasattr(kind, "written_out") for kind in types):
            return NotImplemented  # the factored gradient's own work is seen instead
        if operator in AS_ON_CUDA and all(getattr(arg, "is_sparse", False) for arg in args):
            with self:
                return AS_ON_CUDA[operator](*args)
        inputs, is_on_device = storages_in((args, kwargs)), runtime.is_on_device((args, kwargs))
        if is_on_device and self.waits(operator, args):
            runtime.wait(operator)
        if graph is not None:
            graph.will_use(inputs)

        result = operator(*args, **kwargs)
        fresh = {storage for storage in storages_in(result) - inputs if storage.nbytes()}
        for storage in fresh:
            runtime.memory_of(storage).is_on_device = is_on_device
            runtime.allocated.append(runtime.memory_of(storage))
        if graph is not None and (fresh or operator._schema.is_mutable):
            graph.allocated(fresh)
            if "empty" not in operator.name():
                graph.add_operator(operator, args, kwargs, result)
        return result

    def waits(self, operator, args):
        if operator in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
            return any(index is not None and index.dtype == torch.bool for index in args[1])
        if operator is aten.copy_.default:
            return not self.runtime.is_on_device(args[1]) and not any(args[2:])
        return operator is aten._coalesce.default or not SIZED_BY_DATA.isdisjoint(operator.tags)


def _joined(*parts):
    """PyTorch adds sparse CUDA tensors by joining their entries, unless there are too many."""
    indices = torch.cat([part._indices() for part in parts], 1)
    values = torch.cat([part._values() for part in parts])
    joined = torch.sparse_coo_tensor(indices, values, parts[0].shape, check_invariants=False)
    return joined.coalesce() if len(values) > joined.numel() else joined


def _join_in_place(first, second):
    first.data = _joined(first, second)
    return first


def _cloned(tensor):
    """Autograd copies a gradient only because a mode has seen it, as another test checks."""
    if backward_pass_id() == -1:
        return _joined(tensor)
    parts = (tensor._indices(), tensor._values())
    return torch.sparse_coo_tensor(*parts, tensor.shape, check_invariants=False)


AS_ON_CUDA = {
    aten.add.Tensor: _joined,
    aten.add_.Tensor: _join_in_place,
    aten.clone.default: _cloned,
}
