"""Builds the emulator, and runs the shipped CUDA back end on it with CPU tensors."""

import functools
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from filelock import FileLock
from support import ROOT

from sparse_linear._core.private import dispatch_ignored
from sparse_linear._gpu.kernels import GpuKernels

TOOLS_PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])


@functools.cache
def build_folder():
    import pybind11  # the light tests run without it

    sanitized = "asan" in os.environ.get("LD_PRELOAD", "")
    # A CMake cache is good for one environment only.
    name = f"emulator{'-sanitized' * sanitized}-{'-'.join(Path(sys.prefix).parts[1:])}"
    folder = ROOT / "build" / name
    environment = os.environ | {"LD_PRELOAD": "", "PATH": TOOLS_PATH}
    configure = [
        *("-S", ROOT / "tests/emulator", "-B", folder, "-G", "Ninja"),
        f"-DSPARSE_LINEAR_SANITIZE={sanitized}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):  # the tests may run in several processes
        for arguments in (configure, ["--build", folder]):
            subprocess.run(["cmake", *arguments], env=environment, check=True)
    return folder


@functools.cache
def module(name):
    path = build_folder() / (name + sysconfig.get_config_var("EXT_SUFFIX"))
    spec = importlib.util.spec_from_file_location(name, path)
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def poisoned(tensor):
    """So that an element which no kernel writes reads as NaN or -1."""
    with dispatch_ignored():
        tensor.untyped_storage().fill_(0xFF)
    return tensor


class EmulatedGpu(GpuKernels):
    def __init__(self):
        super().__init__(module("_cuda"), torch.device("cpu"))

    def new_result(self, like, shape):
        return poisoned(like.new_empty(shape))

    def new_workspace(self, words):
        return poisoned(super().new_workspace(words))

    def launch(self, kernel, *arguments):
        return kernel(*arguments, (0, 0, self.new_workspace))


def backend():
    return EmulatedGpu()
