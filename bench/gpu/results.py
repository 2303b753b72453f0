"""The results folder of gpu_check.sh, whose summary is rewritten whenever there is news."""

import json
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gpu.jobs import FAULT, Outcome, Verdict

STAGES = ("build", "tests", "timings", "sanitizer")
FILES = ("summary.txt", "timings.json", *(f"{stage}.log" for stage in STAGES))

REPLAYED = ("replayed lazy Adam", "replayed Adagrad", "replayed AdamW")
TARGET_CARD = "H100"
TARGETS = {  # the races of each, and the least geometric mean of the fastest peer's time over ours
    "forward": (("forward",), 1.5),
    "forward and backward": (("forward+backward",), 2.5),
    "a replayed step": (REPLAYED, 5.0),
}

MOST_LINES_QUOTED = 3
MOST_PEERS_LISTED = 12
_COUNTS = re.compile(r"\d+ (passed|failed|errors?|tests? collected)\b.* in [\d.]+s")

Row = dict[str, Any]


class Results:
    def __init__(self, folder: Path, workloads: Iterable[str]) -> None:
        """`workloads` are those that a mean must cover to be held against its target."""
        folder.mkdir(parents=True, exist_ok=True)
        for name in FILES:
            (folder / name).unlink(missing_ok=True)
        self.folder, self.workloads = folder, list(workloads)
        self.notes: list[str] = []
        self.outcomes: list[tuple[str, Outcome]] = []
        self.timings: Row = {"races": []}

    def log(self, stage: str) -> Path:
        return self.folder / f"{stage}.log"

    def note(self, line: str) -> None:
        print(line)
        self.notes.append(line)
        self._save_summary()

    def record(self, stage: str, outcome: Outcome) -> None:
        print(headline(stage, outcome))
        self.outcomes.append((stage, outcome))
        self._save_summary()

    def save_timings(self, timings: Row) -> None:
        if timings != self.timings:
            self.timings = timings
            (self.folder / "timings.json").write_text(json.dumps(timings, indent=1) + "\n")
            self._save_summary()

    def has_passed(self) -> bool:
        """The sanitizer gets only the time that is left, so it may run out."""
        return not any(
            outcome.verdict is Verdict.FAILED
            or (outcome.verdict is Verdict.OUT_OF_TIME and stage != "sanitizer")
            for stage, outcome in self.outcomes
        )

    def summary(self) -> str:
        """The verdicts come last, as the end of the output is what one sees."""
        machine = self.timings.get("machine", {})
        races = self.timings["races"]
        sections = [
            ["; ".join(f"{name}: {fact}" for name, fact in machine.items())] if machine else [],
            race_lines(races),
            self._peers_left_out(),
            deferral_lines(self.timings.get("points", []), self.timings.get("costs")),
            target_lines(races, self.workloads, machine.get("device", "")),
            self.notes + [line for each in self.outcomes for line in outcome_lines(*each)],
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"

    def _peers_left_out(self) -> list[str]:
        """A missing peer may flatter us."""
        printed = (line for stage, outcome in self.outcomes for line in outcome.lines)
        lines = list(dict.fromkeys(line[:160] for line in printed if " is left out: " in line))
        more = len(lines) - MOST_PEERS_LISTED
        return lines[:MOST_PEERS_LISTED] + [f"timings.log has {more} more."] * (more > 0)

    def _save_summary(self) -> None:
        (self.folder / "summary.txt").write_text(self.summary())


def headline(stage: str, outcome: Outcome) -> str:
    counts = [line.strip("= ") for line in outcome.lines if _COUNTS.search(line)]
    detail = f" ({counts[-1].partition(' in ')[0]})" if counts else ""
    return f"{stage}, {outcome.name}: {outcome.verdict.value} in {outcome.seconds:.0f} s{detail}"


def outcome_lines(stage: str, outcome: Outcome) -> list[str]:
    lines = [line for line in outcome.lines if line.strip()]
    quoted = []
    if outcome.verdict is Verdict.FAILED:
        faults = [line for line in lines if FAULT.search(line)]
        # pytest's closing list has the reasons, which its running one lacks.
        faults = [line for line in faults if line.startswith(("FAILED t", "ERROR t"))] or faults
        quoted = faults[:MOST_LINES_QUOTED] or lines[-MOST_LINES_QUOTED:]
    elif outcome.verdict is Verdict.SKIPPED or outcome.is_quoted:
        quoted = lines[-1:]
    return [headline(stage, outcome), *(f"    {line[:200]}" for line in quoted)]


def race_lines(races: list[Row]) -> list[str]:
    def lines() -> Iterator[str]:
        for mode in dict.fromkeys(race["mode"] for race in races):
            alike = [race for race in races if race["mode"] == mode]
            mean = statistics.geometric_mean(race["ratio"] for race in alike)
            yield f"{mode}: geometric mean {mean:.2f}"
            for race in alike:
                ours = race["contenders"]["SparseLinear"]["seconds"] * 1e3
                name, peer = race["workload"], race["fastest_peer"]
                yield f"  {name:9}{ours:9.3f} ms {race['ratio']:6.2f}  {peer}"

    return ["Our time, the fastest peer's over ours, and that peer", *lines()] if races else []


def deferral_lines(points: list[Row], costs: dict[str, float] | None) -> list[str]:
    if not points:
        return []
    right = sum(each[each["chosen"]] <= min(each["dense"], each["deferred"]) for each in points)
    fitted = "; ".join(f"{name} {cost:,.1f}" for name, cost in (costs or {}).items())
    return [
        f"AdamW chose the faster of dense and deferred updates at {right} of {len(points)} sizes.",
        f"Costs of deferring, in bytes of a full pass: {fitted or 'these sizes do not tell'}.",
    ]


def target_lines(races: list[Row], workloads: list[str], device: str) -> list[str]:
    def line(name: str, modes: tuple[str, ...], target: float) -> str:
        ratios = [race["ratio"] for race in races if race["mode"] in modes]
        if not ratios:
            return f"  {name}: not measured, target {target:g}"
        mean, expected = statistics.geometric_mean(ratios), len(modes) * len(workloads)
        if TARGET_CARD not in device:
            verdict = f"not judged on {device}"
        elif len(ratios) < expected:
            verdict = f"not judged on {len(ratios)} of {expected} races"
        else:
            verdict = "met" if mean >= target else "MISSED"
        return f"  {name}: {mean:.2f}, target {target:g}, {verdict}"

    heading = f"Targets on an {TARGET_CARD}, as geometric means over the fastest peer"
    return [heading, *(line(name, *target) for name, target in TARGETS.items())]
