"""Draws results: bars for races, and lines for sweeps."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

Row = dict[str, Any]

STOCK = "nn.Linear"
PLAIN_NUMBERS = FuncFormatter(lambda number, _: f"{number:,.8g}")


def draw_races(axes: Axes, races: list[Row]) -> None:
    """Each bar starts at a tie, so a loss points to the left."""
    ratios = {
        "the fastest alternative": {at: race["ratio"] for at, race in enumerate(races)},
        STOCK: {
            at: race["contenders"][STOCK]["ratio"]
            for at, race in enumerate(races)
            if STOCK in race["contenders"]
        },
    }
    ratios = {name: bars for name, bars in ratios.items() if bars}
    height = 0.8 / len(ratios)
    for number, (name, bars) in enumerate(ratios.items()):
        places = [at - 0.4 + (number + 0.5) * height for at in bars]
        drawn = axes.barh(places, [r - 1 for r in bars.values()], height, 1, label=f"than {name}")
        labels = [f"{ratio:.0f}" if ratio >= 10 else f"{ratio:.2f}" for ratio in bars.values()]
        axes.bar_label(drawn, labels, padding=2, fontsize=8)
    axes.set(title=races[0]["mode"], xscale="log", xlabel="times faster")
    axes.set_xlim(axes.get_xlim()[0] * 0.7, axes.get_xlim()[1] * 1.5)
    axes.set_yticks(range(len(races)), [race["workload"] for race in races])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)


def draw_sweep(axes: Axes, sweep: Row) -> None:
    for name, measurements in sweep["lines"].items():
        axes.loglog(sweep["points"], measurements, "o-", label=name)
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, high / 30), high * 1.2)  # or a flat line's noise would fill the panel
    axes.set(title=sweep["title"], xlabel=sweep["along"], ylabel=sweep["unit"])
    axes.yaxis.set_major_formatter(PLAIN_NUMBERS)
    axes.grid(alpha=0.3)


def figure_of(results: Row) -> Figure:
    if "races" in results:
        modes = dict.fromkeys(race["mode"] for race in results["races"])
        draw, panels = draw_races, [[r for r in results["races"] if r["mode"] == m] for m in modes]
    else:
        draw, panels = draw_sweep, results["sweeps"]
    figure = Figure((4.2 * len(panels), 4.2), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        draw(axes, panel)
        axes.xaxis.set(major_formatter=PLAIN_NUMBERS, minor_formatter=NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    hardware = "{processor}, {instruction set}, {threads} threads; device: {device}"
    figure.suptitle(hardware.format_map(results["machine"]), fontsize=9)
    return figure
