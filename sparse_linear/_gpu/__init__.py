"""The CUDA kernels, their self-check, and CUDA graphs."""

from sparse_linear._core.kernels import on_first_use
from sparse_linear._gpu import graphs, self_check
from sparse_linear.optim._optimizer import observers
from sparse_linear.optim._updaters import kinds

on_first_use["cuda"] = self_check.first_use
observers.append(graphs.observe)
kinds.insert(0, graphs.captured_updater)
