"""An optimizer's step by the kernels, with nothing put off."""

from sparse_linear._backends import backend_for
from sparse_linear._backends.arguments import DenseGradient, RowSparse, Rule, WeightAndMoments
from sparse_linear._batch.memory import plain
from sparse_linear._training import guard
from sparse_linear._training.row_gradient import as_matrix


def update_now(
    tensors: WeightAndMoments,
    gradient: RowSparse | DenseGradient,
    rule: Rule,
    *,
    is_lazy: bool = False,
) -> None:
    """With row ids, the tensors may have any number of dimensions, and the weight any strides."""
    for tensor in tensors:
        if id(tensor) in guard.posts:
            guard.interrupt(tensor, "a step that is not deferred")
    parameter = tensors.weight
    weight = plain(parameter)
    if gradient.row_ids is not None and (weight is not parameter or weight.dim() != 2):
        moments = (None if moment is None else as_matrix(moment) for moment in tensors[1:])
        tensors = WeightAndMoments(as_matrix(weight), *moments)
    every_row = not is_lazy and rule.has_drift()
    backend_for(weight).update(tensors, gradient, rule, every_row)
    if weight is not parameter:
        parameter.copy_(weight)
