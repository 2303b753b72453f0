"""SampledLinear: chosen logits, the losses and the top-k, in tiles or from drawn classes."""

from sparse_linear._sampled.addmm import sampled_addmm
from sparse_linear._sampled.layer import SampledLinear

__all__ = ["SampledLinear", "sampled_addmm"]
