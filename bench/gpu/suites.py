"""Which tests gpu_check.sh runs, plainly and under compute-sanitizer.

Each suite has its own process, so a fault on the GPU ends only that one.
"""

import argparse
import sys
from dataclasses import dataclass, replace

from gpu.jobs import Job

NO_TESTS_SELECTED = 5  # pytest's status
SANITIZED_CASES = 6


@dataclass(frozen=True)
class Suite:
    paths: tuple[str, ...]
    without: tuple[str, ...] = ()  # files or tests
    needs: str | None = None  # an optional package
    is_for_cuda_alone: bool = False


_WIDTHS = "tests/backends/test_kernels.py::test_every_width"
_COMPILE = "tests/ops/test_compile.py"
SUITES = {
    "streams and graphs": Suite(("tests/gpu",), is_for_cuda_alone=True),
    "kernels": Suite(
        ("tests/backends/test_cuda_kernels.py", "tests/backends/test_kernels.py"), (_WIDTHS,)
    ),
    "widths": Suite((_WIDTHS,)),
    "optimizers": Suite(("tests/optim", "tests/training/test_deferred.py")),
    "batches and gradients": Suite(
        ("tests/batch", "tests/ops"),
        ("tests/batch/test_pandas.py", "tests/batch/test_raw_ids.py", _COMPILE),
    ),
    "output and int8 layers": Suite(
        ("tests/head", "tests/test_quantized.py"), ("tests/head/test_targets.py",)
    ),
    "embeddings": Suite(("tests/test_embedding.py", "tests/test_resize.py")),
    "factored gradient": Suite(
        tuple(f"tests/training/test_{name}.py" for name in ("factored", "fused_step", "sequences"))
    ),
    "compile": Suite((_COMPILE, "tests/export/test_runtimes.py")),
    "one rank": Suite(("tests/distributed/test_one_rank.py",)),
    "properties": Suite(("tests/backends/test_properties.py",), needs="hypothesis"),
    "layer": Suite(("tests/test_layer.py", "tests/test_convert.py"), needs="safetensors"),
}
SANITIZED = [
    ("memcheck", "kernels"),
    ("memcheck", "optimizers"),
    ("memcheck", "streams and graphs"),
    ("racecheck", "kernels"),
    ("racecheck", "optimizers"),
]
_TOOL_OPTIONS = {
    "memcheck": ("--report-api-errors", "no"),  # PyTorch makes calls that are meant to fail
    "racecheck": ("--kernel-name", "kns=sl4cuda"),  # our namespace, as it is mangled
}
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "2",  # the suites share the cores
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # a plugin's warning would be an error
    "COLUMNS": "200",  # or pytest cuts the reason for a failure short
}


def suite_job(name: str, options: argparse.Namespace, cases: int | None = None) -> Job:
    suite, selection = SUITES[name], [f"({options.k})"] if options.k else []
    # -P keeps the checkout from shadowing the build, and -v names a test that hangs.
    command = [sys.executable, "-P", "-m", "pytest", "-v", "--tb=short", "--maxfail=300"]
    command += ["-p", "no:cacheprovider", "--continue-on-collection-errors", *suite.paths]
    command += [f"--{'deselect' if '::' in each else 'ignore'}={each}" for each in suite.without]
    if not suite.is_for_cuda_alone:
        command.append(f"--on={options.device}")
    elif options.device == "cuda":
        selection.append("not emulator")
    else:
        command += ["--collect-only", "-qq"]
    if selection:
        command += ["-k", " and ".join(selection)]
    if cases := 1 if options.quick else cases:
        command.append(f"--cases={cases}")
    return Job(name, [command], _ENVIRONMENT, NO_TESTS_SELECTED if options.k else None)


def sanitizer_job(tool: str, name: str, options: argparse.Namespace) -> Job:
    job = suite_job(name, options, SANITIZED_CASES)
    # By default it gives up on a program that takes ten seconds to reach the GPU.
    sanitizer = ["compute-sanitizer", "--launch-timeout", "0", "--error-exitcode", "1"]
    command = [*sanitizer, "--tool", tool, *_TOOL_OPTIONS[tool], *job.commands[0]]
    environment = job.environment
    if tool == "memcheck" and not SUITES[name].is_for_cuda_alone:  # a graph needs the cache
        # Each tensor is then an allocation of its own, whose bounds memcheck can see.
        environment = environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return replace(job, name=f"{tool} of {name}", commands=[command], environment=environment)
