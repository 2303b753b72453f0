"""Training on several processes."""

from sparse_linear.distributed._data_parallel import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
