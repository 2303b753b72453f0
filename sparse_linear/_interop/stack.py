import sys
from collections.abc import Iterator
from types import FrameType


def calls_from(package: str) -> Iterator[FrameType]:
    """That package's calls in progress, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if f"{frame.f_globals.get('__name__')}.".startswith(f"{package}."):
            yield frame
        frame = frame.f_back
