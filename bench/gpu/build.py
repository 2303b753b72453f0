"""The build stage of gpu_check.sh: both native modules at once, in a copy of the package."""

import ctypes
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from gpu.jobs import ROOT, Job

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute, in cuda.h


def visible_architecture(library: str = "libcuda.so.1") -> str:
    """That of the first visible GPU, such as "9.0". The driver answers sooner than PyTorch."""
    driver = ctypes.CDLL(library)
    device, major, minor = (ctypes.c_int() for _ in range(3))
    status = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    )
    if status != 0:
        raise OSError(f"the CUDA driver gave error {status}")
    return f"{major.value}.{minor.value}"


def nvcc() -> str | None:
    return shutil.which(os.environ.get("CUDACXX") or "nvcc")


def copy_package(site: Path) -> Path:
    """Without the native modules of any earlier build."""
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    return shutil.copytree(ROOT / "sparse_linear", site / "sparse_linear", ignore=ignored)


def module_job(name: str, package: Path, folder: Path, *options: str) -> Job:
    configure = [
        *("cmake", "-S", "csrc", "-B", str(folder), "-G", "Ninja", *options),
        f"-DSPARSE_LINEAR_MODULE={name}",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={package}",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    if find_spec("pybind11"):
        import pybind11

        configure.append(f"-Dpybind11_DIR={pybind11.get_cmake_dir()}")
    build = ["cmake", "--build", str(folder), "--", "-k", "0"]  # shows every file's errors
    return Job(f"{name} module", [configure, build], {"NINJA_STATUS": "[%f/%t, %e s] "})


def cuda_job(package: Path, folder: Path, architecture: str) -> Job:
    # With line numbers, which cost no speed, the sanitizer can say where a fault is.
    options = (f"-DCMAKE_CUDA_COMPILER={nvcc() or 'nvcc'}", "-DCMAKE_CUDA_FLAGS=-lineinfo")
    job = module_job("cuda", package, folder, *options)
    job.environment["TORCH_CUDA_ARCH_LIST"] = architecture
    return job
