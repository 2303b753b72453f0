"""Checking answers, timing calls and weighing their memory."""

import ctypes
import itertools
import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

ROUNDS = 5
_LONG_SECONDS = 1.0

Rounds = dict[str, list[float]]  # each contender's seconds in each round that it ran


class WrongAnswerError(RuntimeError):
    pass


def require_close(
    what: str,
    got: Tensor,
    want: np.ndarray | Tensor,
    tolerance: float = 1e-3,
    bias: np.ndarray | float = 0,
) -> None:
    """Compares each element, so that one wrong row or a NaN cannot hide in an average."""
    if got.shape != want.shape:
        raise WrongAnswerError(f"{what} is wrong: its shape is {tuple(got.shape)}")
    want, bias = (torch.as_tensor(each, device=got.device) for each in (want, bias))
    error, size = (got.detach().float() - want).abs_(), want.abs()
    allowed = tolerance * (size + (size.max() / 100 if size.numel() else 0))
    if got.element_size() == 2:
        # Two roundings, of half an eps each: of the sum, and again once `bias` is added.
        allowed += torch.finfo(got.dtype).eps / 2 * ((want - bias).abs() + size)
    if not (error <= allowed).all():
        raise WrongAnswerError(f"{what} is wrong: off by up to {error.max().item():.3g}")


@dataclass
class Task:
    run: Callable[[Any], object]
    prepare: Callable[[Any], Any]  # makes the argument of `run` from a batch; not timed
    finish: Callable[[], object] | None = None  # does the work that `run` put off


def seconds_of(call: Callable[[Any], object], argument: Any, device: torch.device) -> float:
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Finding the stream and creating an event, at its first use, stay out of the time.
        stream = torch.cuda.current_stream(device)
        end.record(stream)
        torch.cuda.synchronize(device)
        start.record(stream)
        call(argument)
        end.record(stream)
        end.synchronize()
        return start.elapsed_time(end) / 1e3
    began = time.perf_counter()
    call(argument)
    return time.perf_counter() - began


def in_turns(timers: dict[str, Callable[[], float]], count: int = ROUNDS) -> Rounds:
    """Each timer gives its seconds once a round, so that all share any noise."""
    rounds = {name: [timer()] for name, timer in timers.items()}
    for _ in range(count - 1):
        for name, timer in timers.items():
            # A short round may be slow only because its memory is new, so that timer stays.
            if min(rounds[name]) <= max(5 * min(map(min, rounds.values())), _LONG_SECONDS):
                rounds[name].append(timer())
    return rounds


def race(
    tasks: dict[str, Task], batches: Sequence[Any], seconds: float, device: torch.device
) -> dict[str, float]:
    """Seconds a call, in the best round."""
    return {
        name: min(times) for name, times in race_by_round(tasks, batches, seconds, device).items()
    }


def race_by_round(
    tasks: dict[str, Task], batches: Sequence[Any], seconds: float, device: torch.device
) -> Rounds:
    """The median seconds of a call, in each round."""
    rotation = itertools.cycle(batches)

    def one_round(task: Task) -> float:
        if task.finish is not None:
            return _mean_of_a_whole_run(task, batches, device)
        times: list[float] = []
        deadline = time.perf_counter() + seconds / ROUNDS
        while len(times) < 3 or time.perf_counter() < deadline:
            times.append(seconds_of(task.run, task.prepare(next(rotation)), device))
        return statistics.median(times)

    return in_turns({name: partial(one_round, task) for name, task in tasks.items()})


def _mean_of_a_whole_run(task: Task, batches: Sequence[Any], device: torch.device) -> float:
    """A median would hide the work that is put off."""
    total = sum(seconds_of(task.run, task.prepare(batch), device) for batch in batches)
    return (total + seconds_of(lambda _: task.finish(), None, device)) / len(batches)


def peak_bytes(make_task: Callable[[], Task], batch: Any, device: torch.device) -> int | None:
    """The most memory that preparing and running one batch adds, or None if it cannot be known."""
    if device.type == "cuda":
        task = make_task()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        task.run(task.prepare(batch))
        return torch.cuda.max_memory_allocated(device) - before
    if sys.platform != "linux":
        return None
    # In this process, freed memory that an allocator kept would hide the growth.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sparse_linear", "torch.fx.experimental.symbolic_shapes"])
    with ProcessPoolExecutor(1, context) as fresh:
        return fresh.submit(_peak_resident_growth, make_task, batch).result()


def _peak_resident_growth(make_task: Callable[[], Task], batch: Any) -> int | None:
    def status(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    task = make_task()
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:
        return None
    before, code_before = status("VmRSS"), status("RssFile")
    task.run(task.prepare(batch))
    return max(status("VmHWM") - before - (status("RssFile") - code_before), 0)
