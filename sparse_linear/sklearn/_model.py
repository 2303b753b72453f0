"""All that a fitted estimator has learned, one epoch of learning more, and its predictions."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from sparse_linear.data import SparseDataset
from sparse_linear.sklearn._network import Array, Network, own_modes
from sparse_linear.sklearn._options import Options
from sparse_linear.sklearn._samples import Samples, blocks, slices
from sparse_linear.sklearn._targets import Targets


@dataclass(eq=False)
class Model:
    network: Network
    targets: Targets
    random: np.random.Generator
    split_seed: int  # kept, so that a warm start holds out the same rows
    row_norm: float  # in the first call
    steps: int = 0
    rows_trained: int = 0
    losses: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    least_loss: float = math.inf
    # Over every call of partial_fit, so that a weight means the same in each.
    mean_weight: float = 0.0
    rows_weighed: int = 0
    damped_for: tuple[float, bool] | None = None  # alpha, and whether the rate was automatic
    has_converged: bool = False  # in the last call

    def begin_call(self, samples: Samples, options: Options, *, afresh: bool) -> None:
        damped_for = options.alpha, options.rate is None
        if damped_for != self.damped_for or (afresh and self.has_converged):
            self.network.damping = 0.0  # another optimum may be far away
        self.damped_for, self.has_converged = damped_for, False
        if afresh:
            self.mean_weight, self.rows_weighed = 0.0, 0
        self.rows_weighed += len(samples.rows)
        gap = float(samples.weights[samples.rows].mean()) - self.mean_weight
        self.mean_weight += gap * (len(samples.rows) / self.rows_weighed)

    def epoch(self, samples: Samples, options: Options, on_step: Callable[[], object]) -> float:
        """Returns the mean loss without the penalty."""
        dataset = SparseDataset(samples.x, samples.y)
        order = self.random.permutation(samples.rows) if options.shuffle else samples.rows
        shares = (samples.weights[order] / self.mean_weight).astype(self.network.dtype)
        losses = penalties = 0.0
        for batch in slices(len(order), options.batch_size):
            x, y = dataset[order[batch]]
            count = x.shape[0]
            each = self.targets.losses(self.network(x), y)
            loss = each.dot(torch.from_numpy(shares[batch] / count))
            penalty = self.network.step(
                loss,
                options.alpha / (count * self.mean_weight),
                is_damped=options.rate is None,
                lr=options.rate_at(self.steps, self.row_norm, self.targets.linear_rate),
                betas=options.betas,
                eps=options.epsilon,
            )
            self.steps += 1
            self.rows_trained += count
            losses += count * loss.item()
            penalties += count * penalty
            on_step()
        self.losses.append((losses + penalties) / len(order))
        self.least_loss = min(self.least_loss, self.losses[-1])
        return losses / float(shares.sum(dtype=np.float64) or 1)

    def evaluate(self, samples: Samples) -> tuple[float, float]:
        """The score and the mean loss. Both are NaN if an output is not finite."""
        dataset, losses, outcomes = SparseDataset(samples.x, samples.y), [], []
        with torch.no_grad():
            for block in blocks(len(samples.rows), max(self.network.sizes[1:])):
                x, y = dataset[samples.rows[block]]
                if not (out := self.network(x)).isfinite().all():
                    return math.nan, math.nan
                losses.append(self.targets.losses(out, y).numpy())
                outcomes.append(self.targets.outcomes(out, y))
        weights = samples.weights[samples.rows]
        loss = float(np.average(np.concatenate(losses), weights=weights / weights.max()))
        if len(weights) == 1:  # R² has no meaning on one row
            return 0, loss
        return self.targets.score(np.concatenate(outcomes), weights), loss

    def predict(self, x: Any, decode: Callable[[Tensor], Any]) -> Any:
        """What `decode` makes of the outputs for `x`. It may give arrays or sparse matrices."""
        parts = map(decode, self._outputs(x))
        first = next(parts)
        if not isinstance(first, np.ndarray):
            return sp.vstack([first, *parts], format="csr")
        whole: Array = np.empty((x.shape[0], *first.shape[1:]), first.dtype)
        whole[: (end := len(first))] = first
        for part in parts:
            whole[end : end + len(part)] = part
            end += len(part)
        return whole

    def _outputs(self, x: Any) -> Iterator[Tensor]:
        """A block of rows at a time, so that memory stays small."""
        network, dataset = self.network, SparseDataset(x) if sp.issparse(x) else None
        for block in blocks(
            x.shape[0], max(network.sizes if dataset is None else network.sizes[1:])
        ):
            with own_modes(grad=False):
                out = network(sp.csr_array(x[block]) if dataset is None else dataset[block][0])
            if not out.isfinite().all():
                raise ValueError(
                    f"the model's {network.dtype} outputs overflow on this X. Scale it as the "
                    "training data was scaled."
                )
            yield out
