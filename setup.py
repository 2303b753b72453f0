"""Builds the native modules with CMake. Everything else is in pyproject.toml."""

import hashlib
import importlib.util
import re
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


def output_of(*command: str) -> str:
    """Nothing, if the program is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def has_visual_studio() -> bool:
    installer = Path(environ.get("PROGRAMFILES(X86)", "")) / "Microsoft Visual Studio/Installer"
    wanted = ("-products", "*", "-requires", "Microsoft.VisualStudio.Component.VC.Tools.*")
    return bool(output_of(str(installer / "vswhere.exe"), *wanted, "-property", "installationPath"))


def choose_compiler() -> str:
    """CMake finds one that is on the path. Visual Studio needs its own generator."""
    if chosen := environ.get("CXX"):
        return "ziglang" if chosen == "ziglang" else "path"
    if sys.platform == "win32" and not shutil.which("cl") and has_visual_studio():
        return "visual studio"
    # macOS has a c++ even with no compiler, which then fails.
    names = ("c++", "g++", "clang++")
    is_on_path = shutil.which("cl") or any(output_of(name, "--version") for name in names)
    return "path" if is_on_path else "ziglang"


COMPILER = choose_compiler()
# The variables that can change what is built.
SETTINGS = re.compile(r"CC$|CXX|CMAKE_|CUDA|NVCC_|TORCH_CUDA_|MACOSX_|ZIG_|(C|CPP|LD|ARCH)FLAGS")


def find_nvcc() -> str | None:
    home = environ.get("CUDA_HOME") or environ.get("CUDA_PATH")
    usual = [f"{home}/bin/nvcc", "nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    places = [environ.get("CUDACXX"), *usual]
    return next(filter(None, map(shutil.which, filter(None, places))), None)


def toolchain_options() -> list[str]:
    if COMPILER != "ziglang":
        return ["-G", "Ninja"] if COMPILER == "path" else []
    if (package := importlib.util.find_spec("ziglang")) is None:
        sys.exit("there is no C++ compiler. Install one, or run `pip install ziglang`.")
    environ["ZIG"] = str(shutil.which("zig", path=Path(str(package.origin)).parent))
    environ.pop("CXX", None)
    return ["-G", "Ninja", "--toolchain", str(Path("csrc/zig.cmake").resolve())]


def split_arguments(text: str) -> list[str]:
    """As the system's shell would. On Windows, backslashes and apostrophes belong to paths."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if sys.platform == "win32":
        words.escape, words.quotes = "", '"'
    return list(words)


def cmake(module: str, folder: Path, *options: str) -> None:
    # A kept CMake cache would point into the previous, deleted, build environment.
    # MSVC's servers outlive the build, and keep some of its files open.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        configure = [
            *("cmake", "-S", "csrc", "-B", work, *toolchain_options(), *options),
            f"-DSPARSE_LINEAR_MODULE={module}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={folder}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY_RELEASE={folder}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *split_arguments(environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", work, "--config", "Release"], check=True)


def build(module: str, folder: Path, *options: str) -> None:
    """Installing again, as for another extra, reuses a module that was built the same way."""
    sources = sorted(path for path in Path("csrc").rglob("*.*") if path.suffix != ".pyc")
    tools = [environ.get("CXX", "c++"), find_nvcc() or "nvcc"]
    settings = sorted((name, value) for name, value in environ.items() if SETTINGS.match(name))
    facts = [sys.version, options, settings, [output_of(tool, "--version") for tool in tools]]
    facts += [output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv")]
    facts += [(path.as_posix(), path.read_bytes()) for path in (*sources, Path("setup.py"))]
    shelf = Path("build/modules")
    kept = shelf / f"{module}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
    if not kept.is_dir():
        shelf.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=shelf) as fresh:
            cmake(module, Path(fresh, "out").resolve(), *options)
            for old in shelf.glob(f"{module}-*"):
                shutil.rmtree(old)
            Path(fresh, "out").rename(kept)
    shutil.copytree(kept, folder, dirs_exist_ok=True)


def build_cuda(folder: Path) -> None:
    choice, nvcc = environ.get("SPARSE_LINEAR_CUDA", ""), find_nvcc()
    if choice not in ("", "0", "1"):
        sys.exit(f"SPARSE_LINEAR_CUDA must be 0 or 1, but is {choice!r}")
    if choice == "0":
        reason = "SPARSE_LINEAR_CUDA is 0"
    elif nvcc is None:
        reason = "nvcc was not found"
    elif COMPILER == "ziglang":
        reason = "nvcc needs the system's own C++ compiler"
    else:
        try:
            return build("cuda", folder, f"-DCMAKE_CUDA_COMPILER={nvcc}")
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
        try:
            build("cpu", cuda_module.parent)
        except subprocess.CalledProcessError:
            sys.exit(
                "sparse_linear: the kernels did not build, for the reason above. They need C++20. "
                "With the environment variable CXX=ziglang, pip fetches a compiler that has it."
            )


setup(
    ext_modules=[
        Extension("sparse_linear._cpu", []),
        Extension("sparse_linear._cuda", [], optional=True),
    ],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=["ziglang>=0.14"] if COMPILER == "ziglang" else [],  # a build requirement
)
