"""The int8 layer, for inference."""

from sparse_linear._quantized.layer import QuantizedSparseLinear
from sparse_linear._quantized.product import quantized_product

__all__ = ["QuantizedSparseLinear"]

_apply_layer = quantized_product  # its name in a graph of torch.fx that v2 pickled
