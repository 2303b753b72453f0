"""The emulator passes a correct kernel and rejects faulty ones."""

import re
import subprocess

import emulation
import pytest

SCHEDULES = ["forward", "reversed", "1"]
FAULTS = {
    "missing barrier": "wrong result",
    "divergent barrier": "deadlock, with 64 threads at a barrier",
    "early exit": "deadlock, .* 124 at a shuffle, .* 4 exited",
    "wrong mask": "reads a lane outside its mask",
    "lane outside mask": "leaves out its own lane",
    "out-of-bounds write": "heap-buffer-overflow",
    "shared overrun": "heap-buffer-overflow",
    "misaligned load": "misaligned address",
}


def run(fault, schedule):
    program = emulation.build_folder() / "faulty_kernels"
    environment = {"EMULATOR_SCHEDULE": schedule, "ASAN_OPTIONS": "detect_leaks=0:symbolize=0"}
    return subprocess.run([program, fault], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_correct_kernel_passes(schedule):
    assert run("none", schedule).returncode == 0


@pytest.mark.parametrize("schedule", SCHEDULES[:2])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_rejected(fault, schedule):
    result = run(fault, schedule)
    assert result.returncode != 0
    assert re.search(FAULTS[fault], result.stderr), result.stderr
