"""The product for torch.export, in standard operators, so that it runs without this package."""

import torch
from torch import Tensor

from sparse_linear._batch import SparseBatch
from sparse_linear._batch.coordinates import row_of_each_entry


def product(
    x: SparseBatch, weight: Tensor, bias: Tensor | None, alpha: float, beta: float
) -> Tensor:
    """Every target lowers these operators correctly.

    Not so embedding_bag, whose per-sample weights torch-mlir drops, nor index_add, whose ScatterND
    loses repeated rows in multithreaded onnxruntime.
    """
    wide, width = torch.promote_types(weight.dtype, torch.float32), weight.shape[1]
    rows = row_of_each_entry(x.offsets, x.indices.shape[0])
    terms = weight.index_select(0, x.indices.long()).to(wide) * x.values.to(wide).unsqueeze(1)
    out = terms.new_zeros((x.offsets.shape[0] - 1, width))
    out = out.scatter_add(0, rows.unsqueeze(1).expand(-1, width), terms)
    if len(x.shape) != 2:
        out = out.view(*x.shape[:-1], width)
    if alpha != 1:
        out = out * alpha
    if bias is not None:
        out = out + (bias.to(wide) if beta == 1 else bias.to(wide) * beta)
    return out.to(weight.dtype)
