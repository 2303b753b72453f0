"""Draws the error of deferred AdamW beside the bound that docs/deferred.md derives.

Every row of a float64 weight starts alike and gets no gradient. After k steps the layer reads row
k, which is compared with a row that torch.optim.AdamW has stepped each time. The bound is computed
here from the optimizer's options alone, and shares no code with the package.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

import sparse_linear as sl

RATE, DECAY, EPS = 1e-3, 1e-2, 1e-8
ROWS = 4096  # enough for deferral to pay
ROOTS = torch.logspace(-12, 0, 97, dtype=torch.float64)  # sqrt(v) in each column
# As in csrc/cpu/history.cpp.
LIMIT, DEAD_MOMENTUM, LEAST_VARIANCE = 1e-4, 1e-9, 1e-10


class Case(NamedTuple):
    betas: tuple[float, float]
    last_gradient: int  # the number of that step


class Curves(NamedTuple):
    """Each has a number for 1, 2, 3, ... missed steps, relative to the distance travelled."""

    error: list[float]  # of the worst column
    bound: list[float]
    restarts: list[int]


CASES = (Case((0.9, 0.999), 1), Case((0.9, 0.999), 100), Case((0.9, 0.95), 1000))


def two_term_bound(case: Case, steps: range) -> float:
    """For missed steps, counted from the optimizer's first, that lie within one record."""
    (beta1, beta2), t = case.betas, np.array(steps)
    j, correction = t - t[0] + 1, np.sqrt(1 - beta2**t)
    momentum = beta1**j / beta2 ** (j / 2)
    a = RATE * correction / (1 - beta1**t) * momentum * (1 - RATE * DECAY) ** (j[-1] - j)
    e = EPS * correction / beta2 ** (j / 2)
    kept = int((momentum > DEAD_MOMENTUM).sum()) + 1
    dropped = a[kept:].sum() / a[:kept].sum()  # e grows, so these count for no more than their a

    p, u = a[:kept] / np.sqrt(e[:kept]), np.log(e[:kept])
    p /= p.sum()
    u -= p @ u
    variance = max(p @ u**2, LEAST_VARIANCE)
    middle = p @ u**3 / (2 * variance)
    spread = np.sqrt(variance + middle**2)
    q = (u - middle) ** 2 - spread**2
    reach = np.maximum(np.abs(u), abs(middle) + spread)
    gauss = 5 / 384 * (p @ (q**2 * np.exp(reach / 2))) / (p @ np.exp(-np.abs(u) / 2))
    return float(gauss + dropped + LEAST_VARIANCE / 8)


def measure(case: Case, steps: int) -> Curves:
    layer = sl.SparseLinear(ROWS, len(ROOTS), bias=False, dtype=torch.float64)
    torch.nn.init.zeros_(layer.weight)
    row = torch.zeros_like(ROOTS, requires_grad=True)
    options = {"lr": RATE, "betas": case.betas, "eps": EPS, "weight_decay": DECAY}
    ours = sl.optim.AdamW([layer.weight], updates="deferred", **options)
    theirs = torch.optim.AdamW([row], **options)
    for optimizer, weight in ((ours, layer.weight), (theirs, row)):
        optimizer.state[weight] = {
            "step": torch.tensor(float(case.last_gradient)),
            "exp_avg": ROOTS.expand_as(weight).clone(),
            "exp_avg_sq": ROOTS.square().expand_as(weight).clone(),
        }
    layer(sl.one_hot([0], ROWS)).sum().backward()  # only row 0 has a gradient
    row.grad = torch.zeros_like(row)

    curves, of_earlier_records = Curves([], [], []), 0.0
    for missed in range(1, steps + 1):
        ours.step()
        theirs.step()
        if (pending := ours.pending_steps(layer.weight)) == 0:
            sys.exit("error: the step was not deferred")
        if pending == 1 and missed > 1:
            curves.restarts.append(missed)
            of_earlier_records = curves.bound[-1]
        with torch.no_grad():
            read = layer(sl.one_hot([missed], ROWS))[0]
            curves.error.append(((read - row) / row).abs().max().item())
        end = case.last_gradient + missed + 1
        curves.bound.append(
            max(two_term_bound(case, range(end - pending, end)), of_earlier_records)
        )
    return curves


def draw(results: dict[Case, Curves], path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, (case, curves) in zip(panels, results.items(), strict=True):
        missed = range(1, len(curves.error) + 1)
        axes.loglog(missed, curves.error, linewidth=2.5, label="measured error")
        axes.loglog(missed, curves.bound, "--", label="bound")
        axes.axhline(LIMIT, color="black", linewidth=0.8, label="limit on the estimate")
        axes.vlines(curves.restarts, 1e-12, 1e-3, "grey", ":", label="a new record starts")
        title = f"betas {case.betas}\nlast gradient at step {case.last_gradient:,}"
        axes.set(title=title, xlabel="steps missed", ylim=(1e-12, 1e-3))
    panels[0].set_ylabel("error / distance travelled")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", type=Path, nargs="?", help="a PNG file to write")
    parser.add_argument("--steps", type=int, default=1000, help="the most steps that a row misses")
    options = parser.parse_args()
    if not 0 < options.steps < ROWS:
        parser.error(f"--steps must be from 1 to {ROWS - 1}")
    results = {case: measure(case, options.steps) for case in CASES}
    for case, (error, bound, restarts) in results.items():
        print(f"{case}: error {max(error):.1e}, bound {max(bound):.1e}, restarts at {restarts}")
    if options.figure is not None:
        draw(results, options.figure)
    rounding = options.steps * np.finfo(np.float64).eps
    if not all(np.all(np.subtract(c.error, c.bound) <= rounding) for c in results.values()):
        sys.exit("error: the bound does not hold")
