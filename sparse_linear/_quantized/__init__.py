"""The int8 layer, for inference."""

from sparse_linear._quantized.layer import QuantizedSparseLinear

__all__ = ["QuantizedSparseLinear"]
