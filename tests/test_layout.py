"""Imports and includes point one way: down the table in docs/architecture.md."""

import ast
import graphlib
import re
from pathlib import Path

import pytest
from support import ROOT

import sparse_linear as sl

PACKAGE = Path(sl.__file__).parent
FLOORS = [
    {"_compat", "_cpu", "_cuda", "_strategies", "_streams", "_version", "_without_kernels"},
    {"_native"},
    {"_batch"},
    {"_backends"},
    {"_training"},
    {"_ops"},
    {"_head", "_module", "_pretrained"},
    {"_transposed"},
    {"_layer", "_onnx", "_sampled"},
    {"_quantized"},
    {"_replace", "data", "distributed", "export", "optim"},
    {"_released_paths", "sklearn"},
    {"__init__"},
    {"__main__"},
]
FLOOR_OF = {name: number for number, names in enumerate(FLOORS) for name in names}
MAY_INCLUDE = {
    "core": {"core"},
    "cpu": {"core", "cpu"},
    "cuda": {"core", "cuda"},
    "bindings": {"core", "cpu", "cuda", "bindings"},
}


def file_of(name):
    """That of a module, or of the module that holds a name."""
    path = PACKAGE.joinpath(*name.split(".")[1:])
    files = (path / "__init__.py", path.with_suffix(".py"), path.with_suffix(".pyi"))
    return next((file for file in files if file.exists()), None) or file_of(name.rpartition(".")[0])


def imports_of(file):
    names = []
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {file_of(name) for name in names if name.split(".")[0] == "sparse_linear"}


def home_of(file):
    return Path(file.relative_to(PACKAGE).parts[0]).stem


IMPORTS = {file: imports_of(file) for file in PACKAGE.rglob("*.py")}


@pytest.mark.parametrize("home", sorted(set(map(home_of, IMPORTS))))
def test_each_floor_imports_only_from_those_below(home):
    used = {
        home_of(target) for file in IMPORTS if home_of(file) == home for target in IMPORTS[file]
    }
    above = {other for other in used - {home, "_cpu"} if FLOOR_OF[other] >= FLOOR_OF[home]}
    assert above == set()


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) >= len(IMPORTS)


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_includes_point_down(folder):
    text = "".join(file.read_text() for file in (ROOT / "csrc" / folder).rglob("*.*"))
    assert set(re.findall(r'#include "(\w+)/', text)) == MAY_INCLUDE[folder]
