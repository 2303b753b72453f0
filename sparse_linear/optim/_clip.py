"""PyTorch's gradient clipping, for gradients that may be sparse."""

from collections.abc import Iterable

import torch
from torch import Tensor

from sparse_linear._torch_private import coo_values
from sparse_linear.optim._gradient import rows_of


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, as if every gradient were dense. Returns the total norm."""
    stored, zeros = _stored_values(parameters)
    norm = torch.nn.utils.get_total_norm(stored + zeros, norm_type, error_if_nonfinite, foreach)
    scale = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
    for values in stored:
        values.mul_(scale.to(values.device))
    return norm


@torch.no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """`torch.nn.utils.clip_grad_value_`, as if every gradient were dense. `foreach` is ignored."""
    if not clip_value >= 0:
        raise ValueError(f"clip_value must not be negative, but is {clip_value}")
    for values in _stored_values(parameters)[0]:
        values.clamp_(-float(clip_value), float(clip_value))


def _stored_values(parameters: Tensor | Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Each gradient's values, with repeats added up in place, and a zero for any that has gaps."""
    stored, zeros = [], []
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        values = gradient = parameter.grad
        if values is None or gradient is None:
            continue
        if gradient.is_sparse:
            columns, rows = rows_of(gradient)
            values = rows.view(len(columns), *gradient.shape[1:])
            if values.data_ptr() != coo_values(gradient).data_ptr():
                parameter.grad = torch.sparse_coo_tensor(
                    columns[None], values, gradient.shape, is_coalesced=True, check_invariants=False
                )
            if len(columns) < len(gradient):
                zeros.append(values.new_zeros(1))
        if values.numel() > 0:
            stored.append(values)
    return stored, zeros
