"""An optimizer's step on a row-sparse gradient, with nothing put off."""

from sparse_linear._backends import backend_for
from sparse_linear._backends.arguments import RowSparse, Rule, WeightAndMoments
from sparse_linear._training import guard
from sparse_linear._training.deferral import has_no_drift
from sparse_linear._training.row_gradient import as_matrix


def update_now(
    tensors: WeightAndMoments, gradient: RowSparse, rule: Rule, *, is_lazy: bool = False
) -> None:
    """The tensors may have any number of dimensions, and the weight any strides."""
    if guard.posts:
        for tensor in tensors:
            guard.interrupt(tensor, "a step that is not deferred")
    parameter = tensors.weight
    weight = parameter.contiguous()
    if weight is not parameter or weight.dim() != 2:
        moments = (None if moment is None else as_matrix(moment) for moment in tensors[1:])
        tensors = WeightAndMoments(as_matrix(weight), *moments)
    every_row = not (is_lazy or has_no_drift(tensors, rule))
    backend_for(weight).update(tensors, gradient, rule, every_row)
    if weight is not parameter:
        parameter.copy_(weight)
