"""Vowpal Wabbit on a click log, through its own driver and cache files."""

import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from harness.click_log import BITS, ClickLog


def is_installed() -> bool:
    return find_spec("vowpalwabbit") is not None


class VowpalWabbit:
    def __init__(self, training: ClickLog, held_out: ClickLog, folder: Path) -> None:
        self.held_out, self.folder = held_out, folder
        self.training_input = _cached(training, folder / "training")
        self.held_out_input = _cached(held_out, folder / "held_out")

    def one_pass(self, *settings: str) -> tuple[float, float]:
        """The seconds and the held-out log loss. Saving the model is not charged."""
        model, logits = (str(self.folder / name) for name in ("model", "logits"))
        seconds = _run(*self.training_input, *settings, "--final_regressor", model)
        _run(*self.held_out_input, "--testonly", "--initial_regressor", model, "-p", logits)
        return seconds, self.held_out.log_loss(np.loadtxt(logits, ndmin=1))


def _run(*arguments: str) -> float:
    from vowpalwabbit import Workspace

    began = time.perf_counter()
    # Given --passes, the constructor runs the whole pass in native code.
    common = ["--quiet", "--passes=1", f"--bit_precision={BITS}", "--loss_function=logistic"]
    workspace = Workspace(arg_list=[*common, *arguments])
    seconds = time.perf_counter() - began
    workspace.finish()
    return seconds


def _cached(log: ClickLog, text: Path) -> list[str]:
    """Builds a cache, and gives the arguments that read it. A number is its own hash."""
    names = np.array([str(column) for column in range(log.x.shape[1])], object)
    counts = log.x.data.astype(np.intp)  # above 1 where two fields of a row collide
    with text.open("w") as file:
        for click, start, end in zip(log.clicks, log.x.indptr, log.x.indptr[1:], strict=False):
            words = names[log.x.indices[start:end]].repeat(counts[start:end])
            file.write(f"{1 if click else -1} | {' '.join(words.tolist())}\n")
    cache = ["--cache_file", f"{text}.cache"]
    _run("--data", str(text), *cache, "--noop")
    text.unlink()
    return cache
