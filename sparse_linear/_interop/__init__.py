"""What is done for other libraries, none of which is imported."""

from sparse_linear._batch import SparseBatch
from sparse_linear._interop.geometric import NodeFeatures
from sparse_linear._interop.mapped import take_over_mapped_parameters
from sparse_linear._interop.transformers import Initializable
from sparse_linear._interop.transposed import CheckedTransposedWeight
from sparse_linear._layers.base import Layer
from sparse_linear._layers.linear import SparseLinear
from sparse_linear.optim._optimizer import observers

SparseBatch.__bases__ = (NodeFeatures,)
Layer.__bases__ = (Initializable,)
SparseLinear.__bases__ = (CheckedTransposedWeight,)
observers.append(take_over_mapped_parameters)
