"""A CUDA graph for the emulator: work with frozen arguments, on memory at frozen addresses."""

import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from sparse_linear._core.private import dispatch_ignored


def tensors_in(tree):
    """The dense tensors in some arguments, with each sparse one's parts in its place."""
    found = []
    for leaf in tree_leaves(tree):
        if isinstance(leaf, torch.Tensor) and not hasattr(leaf, "terms"):
            found += [leaf._indices(), leaf._values()] if leaf.is_sparse else [leaf]
    return found


def storages_in(tree):
    with dispatch_ignored(), torch._C.DisableTorchFunction():
        return {tensor.untyped_storage() for tensor in tensors_in(tree)}


class Place:
    """Where a tensor lay. As in a real graph, this does not keep its memory."""

    def __init__(self, tensor):
        self.storage, self.dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self.layout = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.layout)


class Graph:
    """The work runs while it is captured, to learn its shapes. Its effects are then undone."""

    def __init__(self):
        self._work, self._pool, self._older_memory = [], set(), []
        self._before = weakref.WeakKeyDictionary()

    def will_use(self, storages):
        for storage in storages - self._pool:
            if storage.nbytes() and storage not in self._before:
                with dispatch_ignored():
                    self._before[storage] = storage.clone()
                self._older_memory.append(weakref.ref(storage))

    def allocated(self, storages):
        self._pool |= storages

    def add(self, work):
        self._work.append(work)

    def add_operator(self, operator, args, kwargs, result):
        leaves = tree_leaves((args, kwargs, result))
        assert not any(getattr(leaf, "is_sparse", False) for leaf in leaves), operator
        arguments, places = tree_map_only(torch.Tensor, Place, ((args, kwargs), result))

        def work():
            args, kwargs = tree_map_only(Place, Place.tensor, arguments)
            result = operator(*args, **kwargs)
            tree_map(lambda place, new: place and place.tensor().copy_(new), places, result)

        self.add(work)

    def end(self):
        for storage, contents in self._before.items():
            storage.copy_(contents)
        self._before.clear()
        self._poison_pool()

    def replay(self):
        if any(storage() is None for storage in self._older_memory):
            raise AssertionError("the graph would use memory that has been freed")
        self._poison_pool()
        for work in self._work:
            work()

    def _poison_pool(self):
        for storage in self._pool:
            storage.fill_(0xFF)
