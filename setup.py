"""Builds the native modules with CMake and Ninja. Everything else is in pyproject.toml."""

import shlex
import shutil
import subprocess
import sys
import tempfile
from os import environ
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def find_nvcc() -> str | None:
    home = environ.get("CUDA_HOME") or environ.get("CUDA_PATH")
    usual = [f"{home}/bin/nvcc", "nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    places = [environ.get("CUDACXX"), *usual]
    return next(filter(None, map(shutil.which, filter(None, places))), None)


def cmake(module: str, folder: Path, *options: str) -> None:
    # A kept CMake cache would point into the previous, deleted, build environment.
    with tempfile.TemporaryDirectory() as build:
        configure = [
            *("cmake", "-S", "csrc", "-B", build, "-G", "Ninja", *options),
            f"-DSPARSE_LINEAR_MODULE={module}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={folder}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", build], check=True)


def build_cuda(folder: Path) -> None:
    choice, nvcc = environ.get("SPARSE_LINEAR_CUDA", ""), find_nvcc()
    if choice not in ("", "0", "1"):
        sys.exit(f"SPARSE_LINEAR_CUDA must be 0 or 1, but is {choice!r}")
    if choice == "0":
        reason = "SPARSE_LINEAR_CUDA is 0"
    elif nvcc is None:
        reason = "nvcc was not found"
    else:
        try:
            return cmake("cuda", folder, f"-DCMAKE_CUDA_COMPILER={nvcc}")
        except subprocess.CalledProcessError:
            reason = f"{nvcc} could not compile them"
    if choice == "1":
        sys.exit(f"SPARSE_LINEAR_CUDA=1 requires the CUDA kernels, but {reason}")
    return print(f"sparse_linear: building without CUDA kernels, as {reason}")


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        cuda_module = Path(self.get_ext_fullpath("sparse_linear._cuda")).resolve()
        cuda_module.unlink(missing_ok=True)  # an earlier build's
        build_cuda(cuda_module.parent)
        cmake("cpu", cuda_module.parent)


setup(
    ext_modules=[
        Extension("sparse_linear._cpu", []),
        Extension("sparse_linear._cuda", [], optional=True),
    ],
    cmdclass={"build_ext": CMakeBuild},
)
