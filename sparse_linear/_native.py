"""Loads the native modules, and prepares the CPU's for this process."""

import os
import runpy
from pathlib import Path
from types import ModuleType

try:
    import sparse_linear._cpu as cpu_module
except ImportError as error:
    raise ImportError(
        f"sparse_linear's native CPU module could not be loaded ({error}). Build it for this "
        "Python with `pip install .` in the source folder; that needs a C++20 compiler with OpenMP."
    ) from error

__all__ = ["check_sources", "cpu_module"]

_PACKAGE = Path(__file__).resolve().parent


def check_sources(module: ModuleType) -> None:
    """Refuses a native module that does not belong with this Python code."""
    built_from = getattr(module, "source_digest", None)
    is_beside_us = Path(str(module.__file__)).resolve().parent == _PACKAGE
    script = _PACKAGE.parent / "csrc" / "source_digest.py"
    if script.is_file():
        is_ours = built_from == runpy.run_path(str(script))["source_digest"]()
        cure = f"`pip install {'-e ' if is_beside_us else ''}.` in {_PACKAGE.parent}"
    else:  # an install, whose files came together
        is_ours = is_beside_us and built_from == getattr(cpu_module, "source_digest", "")
        cure = "`pip install .` in the source folder"
    if not is_ours:
        raise ImportError(
            f"{module.__file__} was built from other sources than those of {_PACKAGE}. "
            f"Rebuild it with {cure}."
        )


check_sources(cpu_module)

if _forced := os.environ.get("SPARSE_LINEAR_ISA"):
    if _forced not in cpu_module.instruction_sets():
        raise ValueError(
            f"SPARSE_LINEAR_ISA is {_forced!r}, but this processor runs only "
            f"{', '.join(cpu_module.instruction_sets())}. Choose one of those, or unset it."
        )
    cpu_module.use_instruction_set(_forced)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=cpu_module.release_threads)
