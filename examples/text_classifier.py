"""Runs bench/text_comparison.py, which trains on your own files and times nn.Linear beside it.

Pass --help for its options. To see how to use the package, read quickstart.py instead.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "bench"))

from text_comparison import (
    Run,
    accuracy,
    compare,
    main,
    new_model,
    plot,
    shuffled_batches,
    tf_idf,
    train,
)

__all__ = [
    "Run",
    "accuracy",
    "compare",
    "main",
    "new_model",
    "plot",
    "shuffled_batches",
    "tf_idf",
    "train",
]

if __name__ == "__main__":
    main()
