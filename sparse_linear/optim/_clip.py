"""PyTorch's gradient clipping, for gradients that may be sparse."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from sparse_linear._backends.arguments import RowSparse
from sparse_linear._batch.validation import refuse_tracing
from sparse_linear._training.row_gradient import rows_of


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, as if every gradient were dense. Returns the total norm."""
    gradients = _gradients(parameters)
    stored = [gradient.values for gradient in gradients if gradient.values.numel() > 0]
    zeros = [gradient.values.new_zeros(1) for gradient in gradients if gradient.has_gaps]
    norm = torch.nn.utils.get_total_norm(stored + zeros, norm_type, error_if_nonfinite, foreach)
    scale = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.change(torch.mul, scale.to(gradient.values.device))
    return norm


@torch.no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """`torch.nn.utils.clip_grad_value_`, as if every gradient were dense. `foreach` is ignored."""
    if not clip_value >= 0:
        raise ValueError(f"clip_value must not be negative, but is {clip_value}")
    for gradient in _gradients(parameters):
        gradient.change(torch.clamp, -float(clip_value), float(clip_value))


class _Gradient:
    """The stored values of a parameter's gradient, with repeated rows added up."""

    def __init__(self, parameter: Tensor, gradient: Tensor) -> None:
        self.parameter, self.values = parameter, gradient
        self.row_ids: Tensor | None = None
        if gradient.is_sparse:
            refuse_tracing("clipping a sparse gradient")
            self.row_ids, rows = rows_of(gradient)
            self.values = rows.view(len(rows), *gradient.shape[1:])
        self.has_gaps = self.values.shape != gradient.shape

    def change(self, operation: Callable[..., Tensor], *arguments: object) -> None:
        if self.row_ids is None:
            operation(self.values, *arguments, out=self.values)
            return
        # Not in place: the sparse gradients of two embeddings may share their values.
        values = operation(self.values, *arguments)
        self.parameter.grad = RowSparse(self.row_ids, values).to_coo(self.parameter.shape)


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[_Gradient]:
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    return [_Gradient(p, p.grad) for p in parameters if p.grad is not None]
