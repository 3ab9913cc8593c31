"""Plots throughput against latency."""

from collections.abc import Mapping
from pathlib import Path

Points = Mapping[int, tuple[float, float]]  # This maps a count of clients to its rate and median milliseconds.


def draw(curves: Mapping[str, Points], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, points), marker in zip(curves.items(), "os^Dvx+*", strict=False):
        axes.plot(*zip(*points.values(), strict=True), marker=marker, label=name)
        for clients, point in points.items():
            axes.annotate(str(clients), point, xytext=(6, -3), textcoords="offset points", fontsize=8)
    axes.set(title=title, xlabel="Requests a second (points name their clients)", ylabel="Median latency, ms")
    axes.set(yscale="log", xlim=(0, None))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
