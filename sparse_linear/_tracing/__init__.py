"""torch.compile. Under torch.func and the older tracers, the core uses its reference."""

from sparse_linear._core.kernels import in_graphs
from sparse_linear._tracing.compiled import CompiledKernels

in_graphs["compile"] = CompiledKernels()
