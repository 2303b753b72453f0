"""The core is small and straight, and runs without any leaf: see docs/architecture.md."""

import ast
import collections
import graphlib
import pickle
import re
import shutil
import sys
from pathlib import Path

import pytest
import scipy.sparse as sp
import torch
from support import ROOT, run_python

import sparse_linear as sl
from sparse_linear._core.native import cpu_module

PACKAGE = Path(sl.__file__).parent
CORE = ["_version", "_core", "_batch", "_ops", "_layers", "optim"]  # from the bottom up
LEAVES = [
    *("_deferred", "_gpu", "_interop", "_quantized", "_sampled", "_tracing"),
    *("data", "distributed", "export", "sklearn"),
]
CORE_TESTS = [
    *("ops/test_addmm.py", "ops/test_gradients.py", "batch/test_batch.py"),
    *("optim/test_optimizers.py", "optim/test_clipping.py", "optim/test_loading.py"),
]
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


def imports_of(file, walk):
    names = []
    for node in walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {file_of(name) for name in names if name.split(".")[0] == "sparse_linear"}


def home_of(file):
    return Path(file.relative_to(PACKAGE).parts[0]).stem


def homes_used_by(home, walk):
    files = (file for file in PACKAGE.rglob("*.py") if home_of(file) == home)
    return {home_of(target) for file in files for target in imports_of(file, walk)} - {"_cpu"}


def test_nothing_lies_loose():
    assert {home_of(file) for file in PACKAGE.rglob("*.py")} == {
        *CORE,
        *LEAVES,
        "__init__",
        "__main__",
    }


@pytest.mark.parametrize("home", CORE + LEAVES)
def test_nothing_imports_a_leaf_and_the_core_s_imports_point_down(home):
    assert homes_used_by(home, ast.walk) <= {*CORE, home, *["data"] * (home == "sklearn")}
    if home in CORE:
        assert homes_used_by(home, ast.iter_child_nodes) <= {*CORE[: CORE.index(home) + 1]}


def test_no_modules_import_each_other():
    imports = {file: imports_of(file, ast.iter_child_nodes) for file in PACKAGE.rglob("*.py")}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) >= len(imports)


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_includes_point_down(folder):
    text = "".join(file.read_text() for file in (ROOT / "csrc" / folder).rglob("*.*"))
    assert set(re.findall(r'#include "(\w+)/', text)) == MAY_INCLUDE[folder]


def test_only_the_guard_and_interop_look_at_the_stack():
    looks = re.compile(r"_getframe|inspect\.(stack|currentframe)|f_back")
    found = {file for file in PACKAGE.rglob("*.py") if looks.search(file.read_text())}
    assert {file for file in found if home_of(file) != "_interop"} == {
        PACKAGE / "_deferred/guard.py"
    }


@pytest.mark.parametrize(
    "leaves",
    [
        pytest.param(LEAVES, marks=pytest.mark.slow, id="all"),
        *(pytest.param([leaf], marks=pytest.mark.extended, id=leaf) for leaf in LEAVES),
    ],
)
def test_the_core_s_tests_pass_without(leaves, tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "sparse_linear")
    shutil.copy(cpu_module.__file__, copy)
    lines = (copy / "__init__.py").read_text().splitlines()
    for leaf in leaves:
        shutil.rmtree(copy / leaf)
        lines = [
            line for line in lines if not re.search(rf"sparse_linear(\.| import ){leaf}\b", line)
        ]
    (copy / "__init__.py").write_text("\n".join(lines))
    tests = [ROOT / "tests" / name for name in CORE_TESTS]
    options = ("-q", "--cases=3", "-m", "not slow", "-k", "not emulator and not deferred")
    assert (
        str(copy)
        in run_python("-c", "import sparse_linear; print(sparse_linear)", cwd=tmp_path).stdout
    )
    run_python("-m", "pytest", *tests, *options, cwd=tmp_path)


@pytest.mark.parametrize("sparse_grad", [False, True])
def test_a_steady_step_makes_few_calls_in_few_files(monkeypatch, sparse_grad):
    monkeypatch.setattr("sparse_linear.optim._optimizer.before_step", [])  # as with no GPU in use
    layer = sl.SparseLinear(100_000, 16, sparse_grad=sparse_grad)
    optimizer = sl.optim.AdamW(layer.parameters(), updates="deferred")
    x, calls = sp.random_array((8, 100_000), density=2e-4, format="csr", dtype="f"), []
    upstream, before = torch.ones(8, 16), sys.getprofile()
    try:
        for step in range(3):
            if step == 2:
                sys.setprofile(
                    lambda frame, event, _: event == "call" and calls.append(frame.f_code)
                )
            optimizer.zero_grad()
            layer(x).backward(upstream)
            optimizer.step()
    finally:
        sys.setprofile(before)
    ours = [code for code in calls if code.co_filename.startswith(str(PACKAGE))]
    by_file = collections.Counter(Path(code.co_filename).name for code in ours)
    assert optimizer.pending_steps(layer.weight) == 3
    assert 0 < len(ours) <= 60, [code.co_name for code in ours]
    assert len({code.co_filename for code in ours}) <= 12, by_file


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_new_pickles_name_no_private_module():
    from fixtures import make_v2

    for name, stored in pickle.loads((make_v2.FOLDER / "objects_v2.pkl").read_bytes()).items():
        if name not in ("mapped", "HDF5", "Dask"):  # these open files
            again = pickle.dumps(pickle.loads(stored), protocol=2)
            assert re.findall(rb"sparse_linear(?:\.\w+)*\._\w+(?=\n)", again) == [], name
