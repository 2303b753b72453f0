"""Moves a model that Hugging Face's `from_pretrained` has loaded off its mapped checkpoint.

Borrowed memory cannot be guarded, and may not be aligned. Nothing else can reach this mapping, and
a step would copy its pages anyway. This ends with the version of transformers that copies them
itself, which 5.27 does not.
"""

from torch import Tensor

from sparse_linear._core.arguments import ORDINARY_TYPES
from sparse_linear._core.kernels import on_huge_pages
from sparse_linear._core.private import storage_users
from sparse_linear._interop.transformers import was_loaded
from sparse_linear.optim._optimizer import Optimizer


def _is_alone_on_its_file(parameter: Tensor) -> bool:
    if not (type(parameter) in ORDINARY_TYPES and was_loaded(parameter) and parameter.is_cpu):
        return False
    storage = parameter.untyped_storage()
    is_alone = storage_users(storage._cdata) == 2  # with the storage's Python object
    return is_alone and not (storage.resizable() or storage.is_shared())


def take_over_mapped_parameters(optimizer: Optimizer, event: str) -> None:
    for parameter in optimizer._parameters() if event == "groups" else ():
        if parameter.requires_grad and _is_alone_on_its_file(parameter):
            values = parameter.detach()
            parameter.data = on_huge_pages(values.new_empty(values.shape)).copy_(values)
