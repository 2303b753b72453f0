"""bench/gpu_check.sh, rehearsed on the CPU with only the packages that it says it needs."""

import json
import os
import re
import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import ROOT

from sparse_linear._core.native import cpu_module

NEEDED = ["torch", "numpy", "scipy", "pytest", "pybind11"]
NOT_NEEDED = ["hypothesis", "matplotlib", "pandas", "psutil", "setuptools", "sklearn"]

# It runs the kernels' tests under memcheck, and reports a fault in anything else.
SANITIZER = """#!/bin/sh
case "$*" in *memcheck*test_kernels*) ;; *) echo "========= Error: planted" && exit 1 ;; esac
while [ ! -f "$1" ]; do shift; done
exec "$@"
"""


def distributions(names):
    """Those, and all that they require but setuptools."""
    found, names = {}, list(names)
    while names:
        distribution = metadata.distribution(names.pop())
        if distribution.name not in (*found, "setuptools"):
            found[distribution.name] = distribution
            for requirement in map(Requirement, distribution.requires or []):
                if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                    names.append(requirement.name)
    return found.values()


def bare_environment(folder, names):
    """Gives the variables that make the script use it. Its compiler fails, as would an emulator."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    entries = {"sparse_linear": Path(cpu_module.__file__).parent}
    for distribution in distributions(names):
        tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
        entries |= {top: distribution.locate_file(top) for top in tops}
    for name, target in entries.items():
        (site / name).symlink_to(target)
    (folder / "bin/compute-sanitizer").write_text(SANITIZER)
    (folder / "bin/compute-sanitizer").chmod(0o755)
    path = os.pathsep.join([f"{folder}/bin", os.defpath])
    variables = {"PYTHON": f"{folder}/bin/python", "PATH": path, "PYTHONPATH": "", "CXX": "false"}
    return os.environ | variables | {"OMP_WAIT_POLICY": "passive"}


def run_check(environment, folder, *options):
    command = [ROOT / "bench/gpu_check.sh", folder.name, *options]
    options = {"capture_output": True, "text": True, "timeout": 900}
    return subprocess.run(command, cwd=folder.parent, env=environment, **options)


def verdicts_in(folder):
    summary = (folder / "summary.txt").read_text()
    return dict(re.findall(r"^(\w+, .*): (passed|FAILED|skipped|out of time) in", summary, re.M))


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return bare_environment(tmp_path_factory.mktemp("environment"), NEEDED)


@pytest.fixture(scope="module")
def rehearsal(environment, tmp_path_factory):
    """.ci/extended rehearses the build, and inductor, which on the CPU needs a compiler."""
    folder = tmp_path_factory.mktemp("rehearsal") / "results"
    options = ("--device=cpu", "--quick", "--deadline=800", "-k", "not inductor")
    finished = run_check(environment, folder, *options, "--stages", "tests", "timings", "sanitizer")
    return folder, finished


def test_the_rehearsal_lacks_the_other_packages(environment):
    code = f"from importlib.util import find_spec; print([*filter(find_spec, {NOT_NEEDED})])"
    printed = subprocess.check_output([environment["PYTHON"], "-c", code], env=environment)
    assert printed.strip() == b"[]"


@pytest.mark.extended
def test_every_job_passes_but_the_planted_faults(rehearsal, script):
    (folder, finished), suites = rehearsal, script("gpu.suites")
    expected = {"tests, import": "passed"}
    for name, suite in suites.SUITES.items():
        expected[f"tests, {name}"] = "skipped" if suite.needs else "passed"
    expected |= {f"timings, {name}": "passed" for name in script("gpu.timings").WEIGHTS}
    expected |= {f"sanitizer, {tool} of {name}": "FAILED" for tool, name in suites.SANITIZED}
    expected["sanitizer, memcheck of kernels"] = "passed"
    assert verdicts_in(folder) == expected, finished.stdout + finished.stderr
    assert finished.returncode == 1
    assert finished.stdout.endswith((folder / "summary.txt").read_text())
    assert "    ========= Error: planted" in finished.stdout


@pytest.mark.extended
def test_the_results_hold_every_race_and_target(rehearsal, script):
    folder, finished = rehearsal
    files = script("gpu.results").FILES
    assert len(files) <= 8
    assert {file.name for file in folder.iterdir()} == {*files} - {"build.log"}
    timings = json.loads((folder / "timings.json").read_text())
    races = {race["mode"]: race for race in timings["races"]}
    steps = ["lazy Adam", "Adagrad", "AdamW"]
    assert [*races] == ["forward", "forward+backward", *(f"replayed {s}" for s in steps), *steps]
    assert races["replayed lazy Adam"]["trial_seconds"].keys() >= {
        "EmbeddingBag, sparse, eager",
        "EmbeddingBag, replayed",
        "addmm CSR, replayed",
    }
    assert len(timings["points"]) == 8
    assert "left out" not in finished.stdout
    assert f"forward: {races['forward']['ratio']:.2f}, target 1.5, not judged" in finished.stdout


def test_every_stage_is_tried_on_a_broken_machine(environment, tmp_path):
    for name in ("torch", "pytest"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} is broken')")
    broken = environment | {"PYTHONPATH": str(tmp_path)}
    finished = run_check(broken, tmp_path / "results", "--device=cpu", "--quick")
    verdicts = verdicts_in(tmp_path / "results")
    failed = {name.split(",")[0] for name in verdicts if verdicts[name] == "FAILED"}
    assert failed == {"build", "tests", "timings", "sanitizer"}
    assert "passed" not in verdicts.values()
    assert "    torch is broken" in finished.stdout
    assert finished.returncode == 1


def test_a_missing_package_is_named_before_any_work(tmp_path):
    environment = bare_environment(tmp_path / "environment", ["numpy", "torch", "pybind11"])
    finished = run_check(environment, tmp_path / "results", "--stages", "tests")
    assert re.match(r"MISSING for .*: scipy, pytest\n$", finished.stdout)
    assert finished.returncode == 1
    assert [file.name for file in (tmp_path / "results").iterdir()] == ["summary.txt"]


def test_with_no_time_every_job_says_so(environment, tmp_path):
    finished = run_check(environment, tmp_path / "results", "--deadline=1", "--architecture=9.0")
    verdicts = verdicts_in(tmp_path / "results")
    assert {name.split(",")[0] for name in verdicts} == {"build", "tests", "timings", "sanitizer"}
    assert set(verdicts.values()) == {"out of time", "skipped"}
    assert finished.returncode == 1


def test_every_file_with_cases_for_a_gpu_is_in_a_suite(script):
    def files_under(paths):
        places = [ROOT / path for path in paths if "::" not in path]
        return {file for place in places for file in (place, *place.rglob("test_*.py"))}

    suites = script("gpu.suites").SUITES.values()
    covered = set().union(*(files_under(s.paths) - files_under(s.without) for s in suites))
    takes_a_device = re.compile(r"^def test_\w+\([^)]*\b(\w+_)?device\b", re.M)
    for_a_gpu = {f for f in ROOT.glob("tests/**/test_*.py") if takes_a_device.search(f.read_text())}
    assert len(for_a_gpu) > 10
    assert for_a_gpu - covered == set()
