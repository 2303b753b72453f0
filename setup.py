"""Builds the native modules with CMake and Ninja. Everything else is in pyproject.toml."""

import shlex
import subprocess
import sys
import tempfile
from os import environ
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        package = Path(self.get_ext_fullpath("sparse_linear._cpu")).resolve().parent
        # A kept CMake cache would point into the previous, deleted, build environment.
        with tempfile.TemporaryDirectory() as build:
            configure = [
                *("cmake", "-S", "csrc", "-B", build, "-G", "Ninja"),
                f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={package}",
                f"-DPython_EXECUTABLE={sys.executable}",
                f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
                *shlex.split(environ.get("CMAKE_ARGS", "")),
            ]
            subprocess.run(configure, check=True)
            subprocess.run(["cmake", "--build", build], check=True)


setup(ext_modules=[Extension("sparse_linear._cpu", [])], cmdclass={"build_ext": CMakeBuild})
