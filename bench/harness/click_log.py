"""A synthetic click log: hashed categorical fields, and labels from a sparse logistic model."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.special import expit

from harness import workloads

BITS, FIELDS = 20, 39
FEWEST_VALUES, MOST_VALUES = 10, 10_000_000  # that a field can take
SHARE_OF_COLUMNS_THAT_MATTER = 0.1


@dataclass(frozen=True)
class ClickLog:
    x: sp.csr_array
    clicks: np.ndarray  # 0 or 1

    def log_loss(self, logits: np.ndarray) -> float:
        return float(np.logaddexp(0, logits * (1 - 2.0 * self.clicks)).mean(dtype=np.float64))


def training_and_held_out(rows: int) -> tuple[ClickLog, ClickLog]:
    """Rows are independent, so a pass in order needs no shuffle. A tenth is held out."""
    random, features = np.random.default_rng(0), 2**BITS
    hashes = random.permutation(features).astype(np.int32)
    columns = np.empty((rows, FIELDS), np.int32)
    for field, values in enumerate(np.geomspace(FEWEST_VALUES, MOST_VALUES, FIELDS)):
        ranks = (values ** random.random(rows)).astype(np.int64)  # Zipf: rank r has a share of 1/r
        columns[:, field] = hashes[(ranks + random.integers(features)) % features]
    parts = (np.ones(columns.size, np.float32), columns.ravel(), np.arange(rows + 1) * FIELDS)
    x = workloads.canonical(sp.csr_array(parts, (rows, features)))
    matters = random.random(features) < SHARE_OF_COLUMNS_THAT_MATTER
    logits = x @ (random.normal(0, 0.7, features) * matters).astype(np.float32)
    clicks = (random.random(rows) < expit(logits - logits.mean() - 1.5)).astype(np.float32)
    cut = rows - max(rows // 10, 1)
    return ClickLog(x[:cut], clicks[:cut]), ClickLog(x[cut:], clicks[cut:])
