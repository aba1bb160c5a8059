"""The chart of docs/performance.md."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

REACHED, MISSED = "#2b7a78", "#c8553d"


def draw_ratios(rows: list[tuple[str, float, float]], path: Path) -> None:
    """A bar from parity to each (name, ratio, goal)."""
    names, ratios, goals = zip(*rows, strict=True)
    places = range(len(rows))
    figure = Figure(figsize=(8, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = [REACHED if ratio >= goal else MISSED for _, ratio, goal in rows]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours, height=0.6)
    axes.scatter(goals, places, marker="|", s=160, color="black", label="goal", zorder=3)
    for place, (_, ratio, goal) in enumerate(rows):
        axes.text(max(ratio, goal, 1) * 1.08, place, f"{ratio:.2f}×", va="center")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xlim(0.1, max(ratios) * 2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(places, [name.replace("`", "") for name in names])
    axes.invert_yaxis()
    axes.set_xlabel("speed against the peer; red misses its goal")
    axes.legend(loc="upper right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "graftfs"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
