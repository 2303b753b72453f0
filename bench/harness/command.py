"""A command is a list of parts. It runs the one that is named, or else each of its defaults."""

import importlib
import os
import subprocess
import sys


def run(about: str | None, parts: list[str], defaults: list[str] | None = None) -> None:
    # SparseLinear asks for huge pages by itself. This gives them to the peers, as PyTorch loads.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    command, *arguments = sys.argv
    if arguments and arguments[0] in parts:
        sys.argv = [f"{command} {arguments[0]}", *arguments[1:]]
        importlib.import_module(f"parts.{arguments[0]}").main()
    elif arguments:
        print(f"usage: {command} [PART [OPTION ...]]\n\n{about}\n\nparts: {', '.join(parts)}")
        print("Each part has its own --help. Run them on an idle machine.")
        sys.exit(0 if arguments[0] in ("-h", "--help") else 2)
    else:
        for part in defaults or parts:
            print(f"\n{command} {part}", flush=True)
            if status := subprocess.call([sys.executable, command, part]):
                sys.exit(status)
