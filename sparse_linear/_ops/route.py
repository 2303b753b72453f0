"""The one choice of path for a product or a gradient."""

import enum

import torch
from torch import Tensor
from torch.compiler import is_compiling

from sparse_linear._compat import is_batched_gradient, is_exporting, is_transforming, is_under_func


class Route(enum.Enum):
    NATIVE = enum.auto()  # autograd.py, over the back end of the device
    REFERENCE = enum.auto()  # plain PyTorch, of which a transform or a tracer sees every step
    COMPILED = enum.auto()  # compiled.py: registered operators over the same back end
    EXPORTED = enum.auto()  # exported.py: standard operators


def choose_route(dense: Tensor, sparse_grad: bool = False, is_backward: bool = False) -> Route:
    """`dense` is the weight or, in a backward pass, the upstream gradient."""
    if not is_compiling():
        is_watched = is_transforming() or (is_backward and is_batched_gradient(dense))
        return Route.REFERENCE if is_watched else Route.NATIVE
    if is_exporting():
        return Route.EXPORTED
    if is_under_func():  # an operator would give tangents of zero
        return Route.REFERENCE
    # A graph cannot add sparse gradients.
    needs_sparse_gradient = sparse_grad and torch.is_grad_enabled() and dense.requires_grad
    return Route.NATIVE if needs_sparse_gradient else Route.COMPILED
