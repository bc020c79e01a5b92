"""A run's record as a bar chart."""

from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure


def draw(run: dict[str, Any], path: Path) -> None:
    """One bar for each peer of each case: how many times faster pyops is."""
    bars: dict[str, list[tuple[float, float]]] = {}
    labels, row = {}, 0.0
    for case in run["cases"]:
        ratios = {
            name: peer["ratio"] for name, peer in case["contenders"].items() if "ratio" in peer
        }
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
        drawn = axes.barh(rows, widths, 0.9, 1, label=name, color=colormaps["tab10"](index % 10))
        texts = [f"{ratio:.{int(ratio < 10)}f}x" for ratio in ratios_of_peer]
        axes.bar_label(drawn, texts, padding=2, fontsize=7)
    axes.set_xscale("log")
    axes.margins(x=0.08, y=0.01)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(list(labels), list(labels.values()), fontsize=8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"Peer's time over pyops' time\n{run['device_name']}", fontsize=10)
    if bars:
        figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)
