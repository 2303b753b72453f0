"""What a few training steps must do to a layer, by torch.optim on gradients from SciPy."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from harness.measure import require_close

SPACED_ROWS = 1000
TOLERANCE = 1e-2
FBGEMM_ADAM = "SparseAdam, with eps added after the bias correction"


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
        is_followed = np.zeros(len(weight), bool)
        is_followed[np.linspace(0, len(weight) - 1, SPACED_ROWS, dtype=np.int64)] = True
        for x in batches:
            is_followed[x.indices] = True
        rows = np.flatnonzero(is_followed)
        self.rows = torch.from_numpy(rows).to(weight.device)
        self.batches = [x[:, rows] for x in batches]
        self.start = self._followed(weight, bias)
        self.upstream, self.eps = upstream.cpu(), eps
        self.moves_by_rule: dict[str, list[Tensor]] = {}

    def require(self, rule: str, weight: Tensor, bias: Tensor) -> None:
        """`rule` names an optimizer of torch.optim, or is FBGEMM_ADAM."""
        if rule not in self.moves_by_rule:
            self.moves_by_rule[rule] = self._moves(rule)
        parts = (self._followed(weight, bias), self.start, self.moves_by_rule[rule])
        for name, end, start, move in zip(("weight", "bias"), *parts, strict=True):
            require_close(f"the update of its {name}", end - start, move, TOLERANCE)

    def _followed(self, weight: Tensor, bias: Tensor) -> list[Tensor]:
        return [weight.detach()[self.rows], bias.detach().clone()]

    def _moves(self, rule: str) -> list[Tensor]:
        weight, bias = (start.clone() for start in self.start)
        is_lazy = rule in ("SparseAdam", FBGEMM_ADAM)
        optimizers = [
            getattr(torch.optim, "SparseAdam" if is_lazy else rule)([weight], eps=self.eps),
            getattr(torch.optim, "Adam" if is_lazy else rule)([bias], eps=self.eps),
        ]
        for step, x in enumerate(self.batches, 1):
            gradient = torch.from_numpy(x.T @ self.upstream.numpy()).to(weight.device)
            if is_lazy:
                touched = torch.from_numpy(x.indices).to(weight.device).unique().long()
                gradient = torch.sparse_coo_tensor(
                    touched[None], gradient[touched], gradient.shape, check_invariants=False
                )
            if rule == FBGEMM_ADAM:
                (group,) = optimizers[0].param_groups
                group["eps"] = self.eps * (1 - group["betas"][1] ** step) ** 0.5
            weight.grad, bias.grad = gradient, self.upstream.sum(0).to(bias.device)
            for optimizer in optimizers:
                optimizer.step()
        return [weight - self.start[0], bias - self.start[1]]
