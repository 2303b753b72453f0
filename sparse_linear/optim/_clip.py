"""PyTorch's gradient clipping, for gradients that may be sparse."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from sparse_linear._core.arguments import Rows, RowSparse
from sparse_linear._core.kernels import kernels_for
from sparse_linear._core.validation import refuse_tracing
from sparse_linear._ops.gradient import FactoredGradient
from sparse_linear._ops.rows import as_gradient, rows_of
from sparse_linear._ops.terms import Terms


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Clips the total norm of dense and sparse gradients in place, and returns what it was.

    It takes the arguments of `torch.nn.utils.clip_grad_norm_`, and gives what that would if every
    gradient were dense. Sparse gradients stay sparse.

    Example:
        >>> layer = sl.SparseLinear(1000, 4, bias=False, sparse_grad=True)
        >>> layer(sl.one_hot([3], 1000)).sum().backward()
        >>> sl.optim.clip_grad_norm_(layer.parameters(), max_norm=1.0)
        tensor(2.)
    """
    gradients = _gradients(parameters)
    terms = [term for gradient in gradients for term in gradient.terms_of_norm(norm_type)]
    norm = torch.nn.utils.get_total_norm(terms, norm_type, error_if_nonfinite, foreach)
    scale = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.change(Tensor.mul_, scale.to(gradient.values.device))
    return norm


@torch.no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamps each element of dense and sparse gradients in place.

    It takes the arguments of `torch.nn.utils.clip_grad_value_`, and gives what that would if every
    gradient were dense. `foreach` is ignored.

    Example:
        >>> layer = sl.SparseLinear(1000, 2, sparse_grad=True)
        >>> layer(sl.one_hot([3], 1000)).sum().backward()
        >>> sl.optim.clip_grad_value_(layer.parameters(), clip_value=0.25)
        >>> layer.weight.grad.to_dense()[3]
        tensor([0.2500, 0.2500])
    """
    if not clip_value >= 0:
        raise ValueError(f"clip_value must not be negative, but is {clip_value}")
    for gradient in _gradients(parameters):
        gradient.change(Tensor.clamp_, -float(clip_value), float(clip_value))


class StoredValues:
    """Those of a parameter's gradient, with repeated rows added up."""

    def __init__(self, parameter: Tensor, gradient: Tensor) -> None:
        self.parameter, self.gradient, self.values = parameter, gradient, gradient
        self.rows: Rows | None = None
        if gradient.is_sparse:
            refuse_tracing("clipping a sparse gradient")
            self.rows = rows_of(gradient)
            self.values = self.rows.values.view(len(self.rows.values), *gradient.shape[1:])

    def terms_of_norm(self, norm_type: float) -> list[Tensor]:
        terms = [self.values] if self.values.numel() > 0 else []
        has_gaps = self.values.shape != self.gradient.shape
        return [*terms, self.values.new_zeros(1)] if has_gaps else terms

    def change(self, operation: Callable[..., Tensor], *arguments: object) -> None:
        if self.rows is None:
            operation(self.values, *arguments)
            return
        # Not in place: the gradients of two embeddings may share their values.
        rows = self.rows._replace(values=operation(self.rows.values.clone(), *arguments))
        if isinstance(rows, RowSparse):
            self.replace(as_gradient(rows, self.gradient.shape))
        else:  # a COO tensor cannot hold the padding
            terms = Terms(rows.values, self.gradient.shape, kernels_for(rows.values))
            terms.add_rows(rows)
            self.replace(FactoredGradient(terms))

    def replace(self, gradient: Tensor) -> None:
        self.parameter.grad = gradient


# Leaves put theirs in front. Each is given a parameter and all of them, and may return None.
kinds: list[Callable[[Any, list[Tensor]], StoredValues | None]] = [
    lambda parameter, _: StoredValues(parameter, parameter.grad)
]


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[StoredValues]:
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    trained = [parameter for parameter in parameters if parameter.grad is not None]
    return [next(filter(None, (kind(p, trained) for kind in kinds))) for p in trained]
