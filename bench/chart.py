"""Draw the figures that `pool.py --json FILE` saved: chart.py FILE IMAGE."""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = ["#0b6e4f", "#c4532d", "#eba38a", "#3d5a98", "#a4b8e0", "#8a8a8a"]
#: The top of the ladder that `fit` climbs.
MOST_ROOM = 2.0


def bars(axes: Axes, results: dict[str, Any], title: str, label: str, height: Any) -> None:
    """A group of bars for each case, with one bar for each allocator."""
    rivals = [name for name in results if not name.startswith("moorage,")]
    cases = list(results[rivals[0]])
    width = 0.86 / len(rivals)
    for place, (name, colour) in enumerate(zip(rivals, COLOURS, strict=False)):
        found = [(index, results[name].get(case)) for index, case in enumerate(cases)]
        drawn = axes.bar(
            [index + (place - (len(rivals) - 1) / 2) * width for index, one in found if one],
            [height(one) for _, one in found if one],
            width,
            label=name,
            color=colour,
        )
        axes.bar_label(drawn, fmt=label, fontsize=6.5)
    axes.set_xticks(range(len(cases)), cases)
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.01, y=0.1)


def spare_percent(result: dict[str, Any]) -> float:
    return ((result["fit"] or MOST_ROOM) - 1) * 100


def draw_slowdowns(panels: dict[str, dict[str, dict[str, float | None]]], image: Path) -> None:
    """For oversized.py: by title, then by way of running, then by job."""
    figure = Figure(figsize=(9, 0.6 + 2.6 * len(panels)), layout="constrained")
    rows = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axes, (title, results) in zip(rows, panels.items(), strict=True):
        axes.set_yscale("log")
        bars(axes, results, f"{title}: a step's time over that with room", "{:.3g}", float)
        axes.axhline(1, color="black", linewidth=0.6)
        axes.set_ylim(bottom=0.7)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    figure.legend(*rows[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(image, dpi=110)


def main(source: str, image: str) -> None:
    figures = json.loads(Path(source).read_text())
    figure = Figure(figsize=(11, 8), layout="constrained")
    speed, fit, threads = figure.subplots(3)
    title = "Nanoseconds per allocation or free (lower is better)"
    bars(speed, figures["speed"], title, "{:.0f}", lambda one: one["ns"])
    title = "Room needed above peak live bytes, % (lower is better; the search ends at 100)"
    bars(fit, figures["fit"], title, "{:.3g}", spare_percent)
    title = "Million calls a second (higher is better)"
    bars(threads, figures["threads"], title, "{:.1f}", lambda one: one["million_per_second"])
    figure.legend(*speed.get_legend_handles_labels(), loc="outside upper center", ncols=6)
    figure.savefig(image, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
