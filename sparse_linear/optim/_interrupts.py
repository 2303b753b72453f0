"""Keeps Ctrl-C out of a step that takes more than one native call for each parameter."""

import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def run_whole(work: Callable[..., _Result], *arguments: object) -> _Result:
    """A Ctrl-C that comes during the work takes effect after it."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return work(*arguments)
    held: list[tuple[Any, ...]] = []
    try:
        signal.signal(signal.SIGINT, lambda *interrupt: held.append(interrupt))
        return work(*arguments)
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
