"""Stands in for the native CPU module when that cannot be loaded.

The native checks are shortcuts: whatever they refuse is checked again in Python. These refuse all.
"""

from typing import NoReturn

from torch import Tensor


class MalformedBatch(ValueError):
    pass


def _refuse(*_: object) -> NoReturn:
    raise MalformedBatch


validate = validate_all = check_update = _refuse


def advise_huge_pages(tensor: Tensor) -> None:
    """It is only advice."""
