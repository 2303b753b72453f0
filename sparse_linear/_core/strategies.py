"""Pins and shows the CPU's choices of strategy, which csrc/cpu/tuner.h makes."""

from typing import Any

_SWITCHES = {
    "serial": ("is_parallel", False),
    "parallel": ("is_parallel", True),
    "cached": ("streams", False),
    "streamed": ("streams", True),
    **{f"reach={level}": ("reach", level) for level in range(4)},
}
_HEADINGS = ("operation", "type", "width", "features", "rows", "entries", "threads", "calls")


def pin(module: Any, setting: str) -> None:
    """Takes the value of SPARSE_LINEAR_STRATEGY, such as "guess" or "blocks,serial"."""
    known = _SWITCHES | {name: ("method", number) for number, name in enumerate(module.methods)}
    words = [word for word in setting.lower().replace(",", " ").split() if word != "guess"]
    pinned = dict(known[word] for word in words if word in known)
    if len(pinned) < len(words):
        raise ValueError(
            f"SPARSE_LINEAR_STRATEGY is {setting!r}, but must be 'guess', or a list of words that "
            f"do not conflict, from {', '.join(known)}. Correct it, or unset it."
        )
    module.pin_strategy(*map(pinned.get, ("method", "is_parallel", "streams", "reach")))


def table(module: Any) -> str:
    """A line for each kind of problem met so far, with its strategy in the words of `pin`."""
    lines = [[*_HEADINGS, "strategy"]]
    for choice in sorted(module.chosen_strategies()):
        *kind, features, rows, entries, threads, calls, method, is_parallel, streams, reach = choice
        sizes = (f"<{2**scale:,}" for scale in (features, rows, entries))
        threading = "parallel" if is_parallel else "serial"
        strategy = f"{method},{threading},{'streamed' if streams else 'cached'},reach={reach}"
        lines.append([*map(str, (*kind, *sizes, threads, calls)), strategy])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
