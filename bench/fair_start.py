"""Import this before PyTorch, which reads its settings once."""

import os
import warnings

# SparseLinear asks for huge pages by itself. This gives them to the peers too.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
