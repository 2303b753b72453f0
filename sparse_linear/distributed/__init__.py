"""Training on several processes."""

from sparse_linear.distributed._data_parallel import DistributedDataParallel
from sparse_linear.distributed._shard import shard

__all__ = ["DistributedDataParallel", "shard"]
