"""What a few training steps must do to a layer, by torch.optim on gradients from SciPy."""

import numpy as np
import scipy.sparse as sp
import torch
from measure import require_close
from torch import Tensor

SPACED_ROWS = 1000
TOLERANCE = 1e-2


class ExpectedUpdate:
    """Follows the bias, every row that the batches touch, and evenly spaced rows besides."""

    def __init__(
        self,
        batches: list[sp.csr_array],
        weight: Tensor,
        bias: Tensor,
        upstream: Tensor,
        eps: float,
    ) -> None:
        spaced = np.linspace(0, len(weight) - 1, SPACED_ROWS, dtype=np.int64)
        self.rows = np.unique(np.concatenate([spaced, *(x.indices for x in batches)]))
        self.batches = [x[:, self.rows] for x in batches]
        self.start = self._followed(weight, bias)
        self.upstream, self.eps = upstream.cpu(), eps
        self.moves_by_rule: dict[str, list[np.ndarray]] = {}

    def require(self, rule: str, weight: Tensor, bias: Tensor) -> None:
        """`rule` names an optimizer of torch.optim."""
        if rule not in self.moves_by_rule:
            self.moves_by_rule[rule] = self._moves(rule)
        parts = (self._followed(weight, bias), self.start, self.moves_by_rule[rule])
        for name, end, start, move in zip(("weight", "bias"), *parts, strict=True):
            require_close(f"the update of its {name}", end - start, move, TOLERANCE)

    def _followed(self, weight: Tensor, bias: Tensor) -> list[Tensor]:
        return [weight.detach()[self.rows].cpu(), bias.detach().cpu().clone()]

    def _moves(self, rule: str) -> list[np.ndarray]:
        weight, bias = (start.clone() for start in self.start)
        is_lazy = rule == "SparseAdam"
        optimizers = [
            getattr(torch.optim, rule)([weight], eps=self.eps),
            getattr(torch.optim, "Adam" if is_lazy else rule)([bias], eps=self.eps),
        ]
        for x in self.batches:
            gradient = torch.from_numpy(x.T @ self.upstream.numpy())
            if is_lazy:
                touched = torch.from_numpy(np.unique(x.indices)).long()
                gradient = torch.sparse_coo_tensor(
                    touched[None], gradient[touched], gradient.shape, check_invariants=False
                )
            weight.grad, bias.grad = gradient, self.upstream.sum(0)
            for optimizer in optimizers:
                optimizer.step()
        return [(weight - self.start[0]).numpy(), (bias - self.start[1]).numpy()]
