"""An optimizer's step by the kernels, with nothing put off."""

from torch import Tensor

from sparse_linear._backends import backend_for
from sparse_linear._backends.arguments import Clock, Gradient, Rule, WeightAndMoments
from sparse_linear._backends.reference import REFERENCE
from sparse_linear._batch.memory import plain
from sparse_linear._training import guard
from sparse_linear._training.row_gradient import as_matrix


def update_now(
    tensors: WeightAndMoments,
    gradient: Gradient,
    rule: Rule,
    clock: Clock | Tensor | None,
    is_lazy: bool = False,
) -> None:
    """If the gradient's values are a matrix, the weight may have any dimensions and strides."""
    for tensor in tensors:
        if id(tensor) in guard.posts:
            guard.interrupt(tensor, "a step that is not deferred")
    parameter = tensors.weight
    weight = plain(parameter)
    if (weight is not parameter or weight.dim() != 2) and gradient.values.dim() == 2:
        moments = (None if moment is None else as_matrix(moment) for moment in tensors[1:])
        tensors = WeightAndMoments(as_matrix(weight), *moments)
    every_row = not is_lazy and rule.has_drift()
    backend = REFERENCE if hasattr(rule, "has_no_kernel") else backend_for(weight)
    backend.update(tensors, gradient, rule, every_row, clock)
    if weight is not parameter:
        parameter.copy_(weight)
