"""Many epochs: when to stop, which weights to keep, and what to show meanwhile."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from sparse_linear.sklearn._model import Model
from sparse_linear.sklearn._network import Layers, divergence
from sparse_linear.sklearn._options import Options
from sparse_linear.sklearn._samples import Samples

# How many times worse than guessing a loss may be. A chunk of a stream can be far from the others.
_WORST_OF_A_FIT, _WORST_OF_A_CHUNK = 2, 100
_SWING = 50  # the steps in which momentum dies away
_NO_BAR = SimpleNamespace(update=lambda: None, set_postfix_str=lambda note, refresh: None)


@dataclass
class Outcome:
    """Filled in as training goes, so that it holds after Ctrl-C too."""

    epochs: int = 0
    best_score: float | None = None
    warning: str | None = None


def train(
    model: Model, samples: Samples, held_out: Samples | None, options: Options, outcome: Outcome
) -> None:
    """Takes epochs until progress ends."""
    best, least_loss, stale = -math.inf, math.inf, 0
    kept: Layers | None = None
    try:
        with _progress(options, samples, options.max_iter) as bar:
            while outcome.epochs < options.max_iter and not model.has_converged:
                loss = model.epoch(samples, options, bar.update)
                outcome.epochs += 1
                note = f"epoch {outcome.epochs}, loss {model.losses[-1]:.4g}"
                if held_out is None:
                    merit, is_starting = -model.losses[-1], False
                else:
                    merit, held_loss = model.evaluate(held_out)
                    if not math.isfinite(held_loss):
                        raise divergence()
                    model.scores.append(merit)
                    note += f", validation score {merit:.4f}"
                    # With many labels, no row is wholly right until long after learning begins.
                    is_starting = best == 0 and held_loss < least_loss - options.tol
                    if (merit, -held_loss) > (best, -least_loss):  # accuracies often tie
                        kept, least_loss = model.network.layers(), held_loss
                        outcome.best_score = merit
                stale = 0 if merit >= best + options.tol or is_starting else stale + 1
                best = max(best, merit)
                model.has_converged = stale > options.patience and not (
                    held_out is None and _is_swinging(model, samples, options, stale)
                )
                bar.set_postfix_str(note, refresh=False)
    finally:
        if kept is not None:
            model.network.load(kept)
    if kept is not None:
        loss = min(loss, least_loss)
    outcome.warning = _complaint(model, loss, _WORST_OF_A_FIT)
    if outcome.warning is None and not model.has_converged:
        outcome.warning = (
            f"training reached max_iter={options.max_iter} before its progress had ended. Raise "
            "max_iter or tol."
        )


def _is_swinging(model: Model, samples: Samples, options: Options, stale: int) -> bool:
    """At the automatic rate, momentum overshoots for more steps than a few short epochs have."""
    steps = stale * math.ceil(len(samples.rows) / options.batch_size)
    recent = model.losses[-stale:]
    return options.rate is None and steps < _SWING and max(recent) - min(recent) > options.tol


def train_once(model: Model, samples: Samples, options: Options, outcome: Outcome) -> None:
    with _progress(options, samples, 1) as bar:
        loss = model.epoch(samples, options, bar.update)
        bar.set_postfix_str(f"loss {model.losses[-1]:.4g}", refresh=False)
    outcome.epochs, outcome.warning = 1, _complaint(model, loss, _WORST_OF_A_CHUNK)


def require_finite(model: Model, samples: Samples, options: Options) -> None:
    """Each step checks the one before it, which leaves the last."""
    _, loss = model.evaluate(replace(samples, rows=samples.rows[: options.batch_size]))
    if not math.isfinite(loss):
        raise divergence()


def _complaint(model: Model, loss: float, worst: float) -> str | None:
    guess = model.targets.loss_of_guessing
    if loss <= worst * guess:
        return None
    return (
        f"the loss is {loss:.3g}, far worse than the {guess:.3g} of guessing. Scale X, as with "
        "MaxAbsScaler, or lower learning_rate_init."
    )


def _progress(options: Options, samples: Samples, epochs: int) -> Any:
    """A bar to use in a `with` statement."""
    if not options.verbose:
        return nullcontext(_NO_BAR)
    try:
        from tqdm import tqdm
    except ImportError as error:
        raise ImportError("verbose needs tqdm. Run: pip install tqdm") from error
    return tqdm(total=epochs * math.ceil(len(samples.rows) / options.batch_size), unit="step")
