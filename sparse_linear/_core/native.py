"""Loads the native modules, and prepares the CPU's for this process."""

import ctypes
import importlib
import os
import runpy
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from sparse_linear._core import private, strategies

_PACKAGE = Path(__file__).resolve().parents[1]
# Loading it again finds PyTorch's C functions. Only Windows does not search what it depends on.
_TORCH_LIBRARY = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
_PAUSE_SOFTLY = 1  # omp_pause_soft


def check_sources(module: ModuleType) -> None:
    """Refuses a native module that does not belong with this Python code."""
    built_from = getattr(module, "source_digest", None)
    is_beside_us = Path(str(module.__file__)).resolve().parent == _PACKAGE
    script = _PACKAGE.parent / "csrc" / "source_digest.py"
    if script.is_file():
        is_ours = built_from == runpy.run_path(str(script))["source_digest"]()
        cure = f"`pip install {'-e ' if is_beside_us else ''}.` in {_PACKAGE.parent}"
    else:  # an install, whose files came together
        of_cpu = getattr(sys.modules.get("sparse_linear._cpu"), "source_digest", "")
        is_ours = is_beside_us and built_from == of_cpu
        cure = "`pip install .` in the source folder"
    if not is_ours:
        raise ImportError(
            f"{module.__file__} was built from other sources than those of {_PACKAGE}. "
            f"Rebuild it with {cure}."
        )


def _load() -> Any:
    try:
        module = importlib.import_module("sparse_linear._cpu")
    except ImportError as error:
        raise ImportError(
            f"its native module did not load ({error}). Build that for this Python with "
            "`pip install .` in the source folder."
        ) from error
    check_sources(module)
    _lend_threads(module)
    module.use_allocator(private.empty_strided_on_cpu)
    _choose_instruction_set(module)
    if setting := os.environ.get("SPARSE_LINEAR_STRATEGY"):
        strategies.pin(module, setting)
    return module


def _lend_threads(module: Any) -> None:
    try:
        library = ctypes.CDLL(_TORCH_LIBRARY)
        functions = library.torch_parallel_for, library.torch_get_num_threads
        module.use_thread_pool(*(ctypes.cast(each, ctypes.c_void_p).value for each in functions))
    except (OSError, AttributeError) as error:
        raise ImportError(
            f"PyTorch's thread pool was not found ({error}). Install PyTorch 2.11 or later."
        ) from error
    # A forked child would wait for ever for OpenMP's workers. The next loop starts new ones.
    if hasattr(os, "register_at_fork") and hasattr(library, "omp_pause_resource_all"):
        os.register_at_fork(before=lambda: library.omp_pause_resource_all(_PAUSE_SOFTLY))


def _choose_instruction_set(module: Any) -> None:
    module.allow_instruction_sets(torch.backends.cpu.get_cpu_capability().lower())
    if forced := os.environ.get("SPARSE_LINEAR_ISA"):
        if forced not in module.instruction_sets():
            raise ValueError(
                f"SPARSE_LINEAR_ISA is {forced!r}, but this processor runs only "
                f"{', '.join(module.instruction_sets())}. Choose one of those, or unset it."
            )
        module.use_instruction_set(forced)


why_no_kernels: str | None = None
if TYPE_CHECKING:
    from sparse_linear import _cpu

    cpu_module = _cpu
else:
    try:
        cpu_module = _load()
    except ImportError as error:
        cpu_module, why_no_kernels = None, str(error)
        warnings.warn(f"sparse_linear will use slower plain PyTorch: {error}", stacklevel=2)

HAS_KERNELS = why_no_kernels is None


def _fingerprint_in_python(*tensors: Any) -> object:
    return [
        (id(t), type(t), t.data_ptr(), t.device, t.dtype, t.shape, t.stride())
        if type(t) in (torch.Tensor, torch.nn.Parameter) and t.layout == torch.strided
        else id(t)
        for t in tensors
    ]


# Equal for the same objects, of the same class, on the same memory and in the same form.
fingerprint = cpu_module.fingerprint if HAS_KERNELS else _fingerprint_in_python

# The device of operands that need no cast or broadcast. None costs only the time to check them.
device_if_fit: Callable[..., Any] = cpu_module.device_if_fit if HAS_KERNELS else lambda *_: None

CPU = cpu_module.host if HAS_KERNELS else torch.device("cpu")  # the very object that it returns

# The value of a step counter on the CPU, without the dispatcher.
read_count: Callable[[Any], float] = cpu_module.read_count if HAS_KERNELS else float
