from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor


class Function(torch.autograd.Function):
    """An autograd Function with one result, whose `apply` has a type."""

    if TYPE_CHECKING:

        @classmethod
        def apply(cls, *arguments: Any) -> Tensor: ...
