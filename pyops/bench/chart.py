"""A run's record as a chart."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyops.bench import sweep


def _ratio_label(ratio: float) -> str:
    return f"{ratio:.1f}x" if ratio < 10 else f"{ratio:.0f}x"


def _ratio_axes(axes: Axes, labels: dict[float, str], title: str) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(list(labels), list(labels.values()), fontsize=8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, fontsize=10)


def draw(run: dict[str, Any], path: Path) -> None:
    """One bar for each peer of each case: how many times faster pyops is."""
    bars: dict[str, list[tuple[float, float]]] = {}
    labels, row = {}, 0.0
    for case in run["cases"]:
        ratios = sweep.peer_ratios(case)
        labels[row + (len(ratios) - 1) / 2] = case["name"]
        for name, ratio in ratios.items():
            bars.setdefault(name, []).append((row, ratio))
            row += 1
        row += 0.7

    figure = Figure(figsize=(8, 1.6 + 0.15 * row), layout="constrained")
    axes = figure.subplots()
    for index, (name, points) in enumerate(bars.items()):
        rows, ratios_of_peer = zip(*points, strict=True)
        widths = [ratio - 1 for ratio in ratios_of_peer]
        drawn = axes.barh(rows, widths, 0.9, 1, label=name, color=colormaps["tab20"](index % 20))
        texts = [_ratio_label(ratio) for ratio in ratios_of_peer]
        axes.bar_label(drawn, texts, padding=2, fontsize=7)
    axes.margins(x=0.08, y=0.01)
    _ratio_axes(axes, labels, f"Peer's time over pyops' time\n{run['device_name']}")
    if bars:
        figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


def draw_sweep(run: dict[str, Any], path: Path) -> None:
    """A dot for each case of `ratios_by_op`, and a mark at each op's geometric mean."""
    by_op = sweep.ratios_by_op(run)
    figure = Figure(figsize=(8, 1.1 + 0.2 * len(by_op)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="0.6", linewidth=1)
    for row, ratios in enumerate(by_op.values()):
        mean = statistics.geometric_mean(ratios)
        axes.plot(ratios, [row] * len(ratios), "o", color="C0", alpha=0.45, markersize=4)
        axes.plot(mean, row, "|", color="black", markersize=11, markeredgewidth=2)
        transform = axes.get_yaxis_transform()
        axes.text(1.01, row, _ratio_label(mean), transform=transform, va="center", size=8)
    title = "Times faster than the fastest peer: drawn cases, and their geometric mean"
    _ratio_axes(axes, dict(enumerate(by_op)), f"{title}\n{run['device_name']}")
    figure.savefig(path, dpi=110)
