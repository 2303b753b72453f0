"""The one table of weights in training, which is all that a product knows of the optimizers."""

import weakref
from typing import Any

from torch import Tensor


class Updater:
    """Steps one parameter: see optim/_updaters.py. This one has left nothing pending."""

    settings: Any = None
    repeat: Any = None  # a Repeat, if native code can take its next step

    def memory_of(self, tensor: Tensor) -> Tensor:
        """An ordinary tensor on the same memory, whose rows may be behind."""
        return tensor

    def current_rows(self, tensor: Tensor, indices: Tensor, is_training: bool) -> Tensor:
        """The same, with the indexed rows up to date."""
        return tensor

    def lend_rows(self, tensor: Tensor, indices: Tensor) -> Tensor:
        """The same again, for code that may keep a view of those rows."""
        return tensor

    def settle(self, cause: str) -> None:
        """Brings every row up to date, because `cause` needs them."""

    def pending_steps(self) -> int:
        return 0

    def is_in_step_with_other_ranks(self, touched: Tensor) -> bool:
        return False


class Slot:
    """The optimizers that hold a parameter share its slot, and the last to step it fills that."""

    def __init__(self) -> None:
        self.updater = Updater()
        self.gets_rows = False  # a product has given it a gradient of only some rows
        self.needs_rows = False  # its steps are deferred or lazy
        self.is_replicated = False
        self.interruptions: Any = None  # of its deferred steps


# By the parameter's id. While rows are behind, its moments and state dict entries are here too.
slots: "weakref.WeakValueDictionary[int, Slot]" = weakref.WeakValueDictionary()

# That table's weak references. Its own `get` is Python, and raises and catches KeyError on a miss.
references: dict[int, "weakref.ref[Slot]"] = slots.data  # type: ignore[attr-defined]

# What can read a weight's memory unseen. It is noted even before an optimizer holds the weight.
state_dict_entries: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()
traced_ids: set[int] = set()


def slot_of(tensor: object) -> Slot | None:
    reference = references.get(id(tensor))
    return None if reference is None else reference()


def memory_of(tensor: Tensor) -> Tensor:
    slot = slot_of(tensor)
    return tensor if slot is None else slot.updater.memory_of(tensor)


def current_rows(tensor: Tensor, indices: Tensor, is_training: bool = False) -> Tensor:
    slot = slot_of(tensor)
    return tensor if slot is None else slot.updater.current_rows(tensor, indices, is_training)


def settle(tensor: object, cause: str) -> None:
    if (slot := slot_of(tensor)) is not None:
        slot.updater.settle(cause)
