"""Sums up the native sources. A build records this, and a checkout compares it at import."""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).parent
SUFFIXES = (".h", ".cpp", ".cu", ".cuh", ".cmake", "CMakeLists.txt")


def source_digest() -> str:
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(FOLDER).as_posix() for path in FOLDER.rglob("[!.]*")):
        if name.endswith(SUFFIXES):
            digest.update(name.encode() + (FOLDER / name).read_bytes())
    return digest.hexdigest()


if __name__ == "__main__":
    print(source_digest())
