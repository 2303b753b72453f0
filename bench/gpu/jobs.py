"""Running commands side by side until a deadline, with their output saved line by line."""

import contextlib
import enum
import os
import re
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parents[2]
GRACE = 4.0  # seconds for an interrupted job to report what it has, as pytest does

# What pytest, compute-sanitizer and compilers print when something is wrong.
FAULT = re.compile(
    r"^(FAILED|ERROR) | (FAILED|ERROR)( +\[ *\d+%\])?$|: (fatal )?error( #\d+-D)?: "
    r"|={9} (Invalid |Error: |Warning: Race|Barrier error)"
)

stopping = threading.Event()  # brings every deadline forward to now


class Verdict(enum.Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    OUT_OF_TIME = "out of time"
    SKIPPED = "skipped"


@dataclass
class Job:
    name: str
    commands: list[list[str]]  # each runs if those before it succeeded
    environment: dict[str, str] = field(default_factory=dict)  # added to this process's
    status_if_skipped: int | None = None
    is_quoted: bool = False  # whether its last line is news even if it passes


@dataclass
class Outcome:
    name: str
    verdict: Verdict
    seconds: float = 0
    lines: list[str] = field(default_factory=list)
    is_quoted: bool = False


def shares(weights: dict[str, float], end: float) -> Iterator[tuple[str, float]]:
    """Gives each name in turn its own deadline. Time that one leaves goes to those after it."""
    left = sum(weights.values())
    for name, weight in weights.items():
        now = time.monotonic()
        yield name, now + (end - now) * weight / left
        left -= weight


def run_together(
    jobs: list[Job],
    log: Path,
    end: float,
    record: Callable[[Outcome], object],
    meanwhile: Callable[[], object] = lambda: None,
) -> None:
    """Returns by `end`, a time of `time.monotonic`. `record` hears of each job as it ends."""
    with log.open("ab", buffering=0) as file, ThreadPoolExecutor(max(len(jobs), 1)) as pool:
        running = {pool.submit(_run, job, file, end) for job in jobs}
        while running:
            ended, running = wait(running, timeout=0.5, return_when=FIRST_COMPLETED)
            meanwhile()
            for future in ended:
                record(future.result())


def _is_over(end: float) -> bool:
    return stopping.is_set() or time.monotonic() >= end - GRACE


def _run(job: Job, log: IO[bytes], end: float) -> Outcome:
    began, outcome = time.monotonic(), Outcome(job.name, Verdict.PASSED, is_quoted=job.is_quoted)

    def keep(line: str) -> None:
        outcome.lines.append(line)
        log.write(f"[{job.name}] {line}\n".encode())

    for command in job.commands:
        if outcome.verdict is Verdict.PASSED:
            log.write(f"[{job.name}] $ {shlex.join(command)}\n".encode())
            outcome.verdict = _verdict_of(job, command, keep, outcome.lines, end)
    outcome.seconds = time.monotonic() - began
    return outcome


def _verdict_of(
    job: Job, command: list[str], keep: Callable[[str], None], lines: list[str], end: float
) -> Verdict:
    if _is_over(end):
        return Verdict.OUT_OF_TIME
    try:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | job.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # so that a signal reaches its children too
        )
    except OSError as error:
        keep(str(error))
        return Verdict.FAILED

    def read() -> None:
        with process.stdout as output, contextlib.suppress(ValueError):  # the log may be closed
            for line in output:
                keep(line.rstrip())

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    while process.poll() is None and not _is_over(end):
        time.sleep(0.05)
    if (status := process.returncode) is None:
        # What the interruption itself causes is no fault.
        verdict = Verdict.FAILED if any(map(FAULT.search, list(lines))) else Verdict.OUT_OF_TIME
        _signal_group(process, signal.SIGINT, GRACE - 1)
    else:
        known = {0: Verdict.PASSED, job.status_if_skipped: Verdict.SKIPPED}
        verdict = known.get(status, Verdict.FAILED)
    _signal_group(process, signal.SIGKILL, 0.5)
    reader.join(0.5 if status is None else GRACE)
    if status is not None and status < 0:
        keep(f"ended by signal {-status}, {signal.strsignal(-status)}")
    return verdict


def _signal_group(process: subprocess.Popen[str], number: int, seconds_to_wait: float) -> None:
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, number)
        process.wait(seconds_to_wait)
