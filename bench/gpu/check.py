"""Builds, tests, times and sanitizes on a GPU, within one deadline and without the network.

Every stage runs whatever became of those before it, and results are saved as they come.
"""

import argparse
import os
import shutil
import signal
import sys
import sysconfig
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from gpu import build as gpu_build
from gpu import jobs as gpu_jobs
from gpu.jobs import Job, Outcome, Verdict
from gpu.results import STAGES, Results
from gpu.suites import SANITIZED, SUITES, sanitizer_job, suite_job
from gpu.timings import WORKLOADS, Timings

# How the time after the build is divided. The build takes what it needs, as nothing runs without.
WEIGHTS = {"tests": 3.0, "timings": 5.5, "sanitizer": 1.5}
ESSENTIAL_PACKAGES = ("torch", "numpy", "scipy")


class Check:
    def __init__(self, options: argparse.Namespace, results: Results, scratch: Path) -> None:
        self.options, self.results, self.scratch = options, results, scratch

    def run(self, end: float) -> None:
        if "build" in self.options.stages:
            self.build(end)
        weights = {stage: WEIGHTS[stage] for stage in WEIGHTS if stage in self.options.stages}
        for stage, its_end in gpu_jobs.shares(weights, end):
            getattr(self, stage)(its_end)

    def build(self, end: float) -> None:
        site = self.scratch / "site"
        package = gpu_build.copy_package(site)
        paths = [str(site), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        jobs = [
            gpu_build.module_job("cpu", package, self.scratch / "cpu"),
            # On a new machine the first import is slow, and it need not wait for the build.
            Job("PyTorch", [[sys.executable, "-c", "import scipy.sparse, torch._dynamo"]]),
        ]
        if self.options.device == "cuda" or self.options.architecture:
            try:
                architecture = self.options.architecture or gpu_build.visible_architecture()
                jobs.append(gpu_build.cuda_job(package, self.scratch / "cuda", architecture))
            except OSError as error:
                reason = f"no GPU is visible: {error}"
                self.results.record("build", Outcome("cuda module", Verdict.FAILED, 0, [reason]))
        self._run_together("build", jobs, end)

    def tests(self, end: float) -> None:
        jobs = [Job("import", [[sys.executable, "-P", "-m", "sparse_linear"]], is_quoted=True)]
        for name, suite in SUITES.items():
            if suite.needs is None or find_spec(suite.needs):
                jobs.append(suite_job(name, self.options))
            else:
                self._skip("tests", name, f"{suite.needs} is not installed")
        self._run_together("tests", jobs, end)

    def timings(self, end: float) -> None:
        Timings(self.options, self.results, self.scratch).run(end)

    def sanitizer(self, end: float) -> None:
        if shutil.which("compute-sanitizer") is None:
            self._skip("sanitizer", "all", "compute-sanitizer is not on the path")
        else:
            jobs = [sanitizer_job(tool, name, self.options) for tool, name in SANITIZED]
            self._run_together("sanitizer", jobs, end)

    def _run_together(self, stage: str, jobs: list[Job], end: float) -> None:
        record = partial(self.results.record, stage)
        gpu_jobs.run_together(jobs, self.results.log(stage), end, record)

    def _skip(self, stage: str, name: str, reason: str) -> None:
        self.results.record(stage, Outcome(name, Verdict.SKIPPED, 0, [reason]))


def missing_needs(options: argparse.Namespace) -> list[str]:
    packages, programs = [*ESSENTIAL_PACKAGES], {}
    if {"tests", "sanitizer"} & {*options.stages}:
        packages += ["pytest", "pybind11"]
    if "build" in options.stages:
        packages.append("pybind11")
        programs = {name: shutil.which(name) for name in ("cmake", "ninja")}
        if options.device == "cuda" or options.architecture:
            programs["nvcc"] = gpu_build.nvcc()
    missing = [name for name in dict.fromkeys(packages) if find_spec(name) is None]
    return missing + [name for name, path in programs.items() if path is None]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/gpu_check.sh", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="RESULTS_FOLDER")
    add("--deadline", type=float, default=540, metavar="SECONDS", help="default: %(default)s")
    add("--stages", nargs="+", choices=STAGES, default=STAGES, help="default: all")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses the run")
    add("--architecture", help="build for this one, such as 9.0, and not for the visible GPU")
    add("--quick", action="store_true", help="one case of each test, and one tiny workload")
    add("-k", metavar="EXPRESSION", help="run only the tests that match, as in pytest")
    options = parser.parse_args()
    if not options.deadline > 0:
        parser.error(f"--deadline must be positive, but is {options.deadline}")
    if sys.version_info < (3, 11):
        parser.error("the tests need Python 3.11 or later. Name one in $PYTHON.")
    return options


def main() -> None:
    began, options = time.monotonic(), parse()
    try:
        results = Results(options.folder, WORKLOADS)
    except OSError as error:
        sys.exit(f"error: cannot write to {options.folder}: {error.strerror}")
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    folders = [os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts"), str(toolkit)]
    os.environ |= {"PATH": os.pathsep.join(folders), "PYTHONUNBUFFERED": "1"}
    os.environ.pop("PYTHONSAFEPATH", None)  # the benchmarks import from their own folder

    if missing := missing_needs(options):
        results.note(f"MISSING for {sys.executable}: {', '.join(missing)}")
        if set(missing) & set(ESSENTIAL_PACKAGES):
            sys.exit("error: nothing can run without PyTorch, NumPy and SciPy")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: gpu_jobs.stopping.set())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        Check(options, results, Path(scratch)).run(began + options.deadline)
    print("\n" + results.summary(), end="")
    sys.exit(0 if results.has_passed() else 1)


if __name__ == "__main__":
    main()
