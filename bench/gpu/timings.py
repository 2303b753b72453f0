"""The timings stage of gpu_check.sh: one benchmark at a time, each alone on the GPU."""

import argparse
import contextlib
import json
import sys
from functools import partial
from pathlib import Path

from gpu.jobs import Job, Outcome, Verdict, run_together, shares
from gpu.results import Results, Row

WORKLOADS = ["text10", "text", "onehot", "logistic", "clicks", "cells", "chess", "tags"]

# Those that have targets come first.
WEIGHTS = {"product": 4.0, "replay": 4.0, "step": 2.5, "deferral_costs": 1.5}
ARGUMENTS = {
    "product": ["--rows=16384", "--most-entries=4000000", "--batches=2", "--seconds=0.2"],
    "replay": ["--batches=8", "--seconds=0.1"],
    "step": ["--batches=16", "--seconds=0.1"],
    "deferral_costs": ["--seconds=0.2"],
}
_TINY_RACE = ["--rows=8", "--batches=4", "--seconds=0.001"]
_TINY_GRID = ["--features", "64", "512", "--widths", "4", "8", "--touched", "4", "32"]
QUICK_ARGUMENTS = {
    "product": [*_TINY_RACE, "--no-memory"],
    "replay": _TINY_RACE,
    "step": _TINY_RACE,
    "deferral_costs": [*_TINY_GRID, "--seconds=0.001"],
}


class Timings:
    def __init__(self, options: argparse.Namespace, results: Results, scratch: Path) -> None:
        self.options, self.results, self.scratch = options, results, scratch
        self.saved_by_attempt: dict[Path, Row] = {}

    def run(self, end: float) -> None:
        is_quick = self.options.quick
        workloads, arguments = (["onehot"], QUICK_ARGUMENTS) if is_quick else (WORKLOADS, ARGUMENTS)
        for script, its_end in shares(WEIGHTS, end):
            if script == "deferral_costs":
                self._attempt(script, script, arguments[script], its_end)
            else:
                self.race(script, workloads, arguments[script], its_end)

    def race(self, script: str, workloads: list[str], arguments: list[str], end: float) -> None:
        """A fault on the GPU ends a process, so a new one takes the workloads after that one."""
        name, failures_in_a_row = script, 0
        while workloads and failures_in_a_row < 2:
            verdict, saved = self._attempt(name, script, [*workloads, *arguments], end)
            if verdict is not Verdict.FAILED:
                return
            finished = [race["workload"] for race in saved.get("races", [])]
            failures_in_a_row = 1 if finished else failures_in_a_row + 1
            failed = workloads.index(finished[-1]) + 1 if finished else 0
            name = f"{script} after {workloads[min(failed, len(workloads) - 1)]}"
            workloads = workloads[failed + 1 :]

    def _attempt(
        self, name: str, script: str, arguments: list[str], end: float
    ) -> tuple[Verdict, Row]:
        file = self.scratch / f"{len(self.saved_by_attempt)}.json"
        self.saved_by_attempt[file] = {}
        command = [sys.executable, "bench/speed.py", script, *arguments]
        job = Job(name, [[*command, f"--device={self.options.device}", f"--json={file}"]])
        outcomes: list[Outcome] = []
        gather = partial(self._gather, file)
        run_together([job], self.results.log("timings"), end, outcomes.append, gather)
        self.results.record("timings", outcomes[0])
        return outcomes[0].verdict, self.saved_by_attempt[file]

    def _gather(self, file: Path) -> None:
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):  # not written in full
            self.saved_by_attempt[file] = json.loads(file.read_text())
        merged: Row = {"races": []}
        for saved in self.saved_by_attempt.values():
            merged |= saved | {"races": merged["races"] + saved.get("races", [])}
        merged.pop("geometric_means", None)  # of one attempt alone
        self.results.save_timings(merged)
