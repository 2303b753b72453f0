"""Running the network over a matrix a block of rows at a time, so that memory stays small."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from sparse_linear.data import SparseDataset
from sparse_linear.sklearn._network import Array, Network, own_modes
from sparse_linear.sklearn._samples import blocks


def predicted(network: Network, x: Any, decode: Callable[[Tensor], Any]) -> Any:
    """What `decode` makes of the outputs for all of `x`. It may give arrays or sparse matrices."""
    parts = map(decode, _outputs(network, x))
    first = next(parts)
    if not isinstance(first, np.ndarray):
        return sp.vstack([first, *parts], format="csr")
    whole: Array = np.empty((x.shape[0], *first.shape[1:]), first.dtype)
    whole[: (end := len(first))] = first
    for part in parts:
        whole[end : end + len(part)] = part
        end += len(part)
    return whole


def _outputs(network: Network, x: Any) -> Iterator[Tensor]:
    dataset = SparseDataset(x) if sp.issparse(x) else None
    for block in blocks(x.shape[0], max(network.sizes if dataset is None else network.sizes[1:])):
        with own_modes(grad=False):
            out = network(sp.csr_array(x[block]) if dataset is None else dataset[block][0])
        if not out.isfinite().all():
            raise ValueError(
                f"the model's {network.dtype} outputs overflow on this X. Scale it as the training "
                "data was scaled."
            )
        yield out
