"""Linear layers for sparse input: `y = x @ weight + bias` without the dense `x`."""

import pkgutil

# Inside a checkout this folder shadows the installed package, which holds the native modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from sparse_linear import _released_paths as _released_paths
from sparse_linear import data, distributed, export, optim
from sparse_linear._batch import SparseBatch
from sparse_linear._batch.conversion import as_batch
from sparse_linear._batch.encoders import multi_hot, one_hot
from sparse_linear._batch.operations import cat, dropout, normalize
from sparse_linear._layer import SparseLinear
from sparse_linear._ops.addmm import addmm
from sparse_linear._ops.sampled import sampled_addmm
from sparse_linear._quantized import QuantizedSparseLinear
from sparse_linear._replace import convert
from sparse_linear._sampled import SampledLinear
from sparse_linear._version import __version__

__all__ = [
    "QuantizedSparseLinear",
    "SampledLinear",
    "SparseBatch",
    "SparseLinear",
    "__version__",
    "addmm",
    "as_batch",
    "cat",
    "convert",
    "data",
    "distributed",
    "dropout",
    "export",
    "multi_hot",
    "normalize",
    "one_hot",
    "optim",
    "sampled_addmm",
]
