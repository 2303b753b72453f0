"""Linear layers for sparse input: `y = x @ weight + bias` without the dense `x`."""

import pkgutil

import torch

# Inside a checkout this folder shadows the installed package, which holds the native modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from sparse_linear import optim
from sparse_linear._batch import SparseBatch
from sparse_linear._batch.conversion import as_batch
from sparse_linear._batch.encoders import multi_hot, one_hot
from sparse_linear._batch.hashing import hash_ids
from sparse_linear._batch.operations import cat, dropout, normalize
from sparse_linear._batch.vocabulary import Vocabulary
from sparse_linear._core.names import publish
from sparse_linear._layers.convert import convert
from sparse_linear._layers.embedding import ConvertedTable, Embedding, EmbeddingBag
from sparse_linear._layers.linear import SparseLinear
from sparse_linear._layers.resize import resize
from sparse_linear._ops.addmm import addmm
from sparse_linear._version import __version__

# isort: off
# The leaves. Each registers itself with the core, which runs without any of them.
import sparse_linear._deferred
import sparse_linear._gpu
import sparse_linear._tracing
import sparse_linear._interop  # noqa: F401
from sparse_linear._quantized import QuantizedSparseLinear
from sparse_linear._sampled import SampledLinear, sampled_addmm
from sparse_linear import data
from sparse_linear import distributed
from sparse_linear import export

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "QuantizedSparseLinear",
    "SampledLinear",
    "SparseBatch",
    "SparseLinear",
    "Vocabulary",
    "__version__",
    "addmm",
    "as_batch",
    "cat",
    "convert",
    "data",
    "distributed",
    "dropout",
    "export",
    "hash_ids",
    "multi_hot",
    "normalize",
    "one_hot",
    "optim",
    "resize",
    "sampled_addmm",
]

publish(
    __name__,
    ConvertedTable,
    formerly="_convert _encode _functional _layer _operations _ops.sampled _replace",
)
# Unpickling calls the constructor, which checks the arrays. The other names are those of v1 and v2.
torch.serialization.add_safe_globals(
    [(SparseBatch, f"{__name__}{home}.SparseBatch") for home in ("", "._batch", "._batch.batch")]
)
