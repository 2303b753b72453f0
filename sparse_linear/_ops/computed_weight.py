"""Whether a weight that is computed from parameters can pass a sparse gradient back to them."""

from typing import Any

from torch import Tensor

from sparse_linear._compat import running_data_parallel, saved_divisor

# Most other derivatives, even a transpose's, refuse a sparse gradient.
_ELEMENTWISE = {
    *(f"{name}Backward0" for name in ("Abs", "Add", "Alias", "Clone", "Exp", "Mul", "Neg", "Pow")),
    *("AddBackward1", "MulBackward1", "SubBackward0", "SubBackward1", "RsubBackward1"),
}


def takes_sparse_gradient(weight: Tensor) -> bool:
    if weight.grad_fn is None:
        return True
    if running_data_parallel() is not None:  # it expects dense gradients of the parameters
        return False
    waiting: list[Any] = [weight.grad_fn]
    seen = set(waiting)
    while waiting:
        if not _passes_it_on(node := waiting.pop(), weight):
            return False
        earlier = {before for before, _ in node.next_functions if before is not None} - seen
        seen |= earlier
        waiting += earlier
    return True


def _passes_it_on(node: Any, weight: Tensor) -> bool:
    if (leaf := getattr(node, "variable", None)) is not None:
        return bool(leaf.shape == weight.shape and leaf.dtype == weight.dtype)
    if node.name() == "DivBackward0":
        return saved_divisor(node).dim() == 0
    return node.name() in _ELEMENTWISE
