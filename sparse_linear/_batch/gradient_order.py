"""PyTorch takes a compressed tensor to be sorted, and so gives its values' gradients sorted."""

from typing import Any

import torch
from torch import Tensor


def keep_gradients_in_order(x: Tensor, lines: Tensor, indices: Tensor) -> None:
    """`lines` has the compressed row or column of each entry, counted through any stack."""
    positions = lines * max(x.shape[-2:]) + indices
    if (positions.diff() > 0).all():
        return
    source, is_csc = x.grad_fn, x.layout == torch.sparse_csc
    is_distinct = len(positions.unique()) == len(positions)
    if is_distinct and source is None:  # a leaf's gradient has the leaf's own indices
        return
    is_constructed = source is not None and "SparseCompressedTensor" in source.name()
    if not (is_distinct and is_constructed and (is_csc or x.layout == torch.sparse_csr)):
        raise ValueError(
            f"this {x.layout} tensor needs a gradient but has unsorted or repeated indices, so "
            "PyTorch may give it to the wrong values. Sort them and add up repeats, or build "
            "sl.SparseBatch(offsets, indices, values, shape), which takes any order."
        )
    places, shape = (lines, indices.clone()), x.values().shape

    def in_stored_order(_: Any, of_matrix: Any) -> tuple[Tensor] | None:
        if of_matrix[0] is None:
            return None
        dense = of_matrix[0].to_dense()  # as the constructor's own backward has just done
        return ((dense.mT if is_csc else dense).flatten(0, -2)[places].view(shape),)

    assert source is not None
    source.register_hook(in_stored_order)
