"""Loads the native CPU module and prepares it for this process."""

import os

try:
    import sparse_linear._cpu as cpu_module
except ImportError as error:
    raise ImportError(
        f"sparse_linear's native CPU module could not be loaded ({error}). Build it for this "
        "Python with `pip install .` in the source folder; that needs a C++20 compiler with OpenMP."
    ) from error

__all__ = ["cpu_module"]

if _forced := os.environ.get("SPARSE_LINEAR_ISA"):
    if _forced not in cpu_module.instruction_sets():
        raise ValueError(
            f"SPARSE_LINEAR_ISA is {_forced!r}, but this processor runs only "
            f"{', '.join(cpu_module.instruction_sets())}. Choose one of those, or unset it."
        )
    cpu_module.use_instruction_set(_forced)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=cpu_module.release_threads)
