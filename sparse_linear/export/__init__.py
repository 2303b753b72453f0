"""Models with sparse inputs, as artefacts that run where this package is not installed.

Each function takes example inputs as the model's `forward` does, and exports in eval mode.
A sparse input named `x` becomes three: int64 `x_offsets`, int64 `x_indices`, and `x_values` in the
model's type, or in float32 for an int8 layer. The first dimension and the number of entries may
vary. The artefact checks them. It is traced on zeros, so it holds none of the example's data.
"""

from sparse_linear._core.kernels import in_graphs
from sparse_linear._core.names import publish
from sparse_linear.export._kernels import ExportedKernels
from sparse_linear.export._programs import to_mlir, to_onnx, to_program

__all__ = ["to_mlir", "to_onnx", "to_program"]

publish(__name__)
in_graphs["export"] = ExportedKernels()
