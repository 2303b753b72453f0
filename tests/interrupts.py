"""Ctrl-C at a chosen line of the package."""

import itertools
import linecache
import sys
from pathlib import Path

import sparse_linear as sl

PACKAGE = str(Path(sl.__file__).parent)


def is_interrupted(work, at_line):
    """Raises KeyboardInterrupt as `work` reaches that many lines of the package."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        # Tracing stops again at a `with` line just before its exit runs, which no signal can do.
        is_leaving = event == "line" and source_line(frame).startswith("with ")
        if event == "line" and not is_leaving and next(lines) == at_line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def source_line(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
