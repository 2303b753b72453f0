"""Training on several processes."""

import sys

from sparse_linear._core.names import publish
from sparse_linear.distributed import _product, _updater
from sparse_linear.distributed._data_parallel import DistributedDataParallel
from sparse_linear.distributed._shard import shard
from sparse_linear.optim import _clip, _updaters

__all__ = ["DistributedDataParallel", "shard"]

publish(__name__, _product.Call)
sys.modules["sparse_linear._ops.exchange"] = _product  # as a sharded layer's pickle of v2 has it
_updaters.kinds.insert(0, _updater.sharded_updater)
_clip.kinds.insert(0, _updater.values_of_shard)
