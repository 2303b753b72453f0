"""What every benchmark shares. Importing it makes the examples importable, for their data."""

import sys
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

sys.path.append(str(ROOT / "examples"))
warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
