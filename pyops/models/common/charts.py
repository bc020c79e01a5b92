"""Charts of scores, saved as new files."""

from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from pyops.io import writing
from pyops.models.common.lettering import font_file

_MAX_NAMED_CLASSES = 60


def new_picture_path(name: Path | str, endings: tuple[str, ...] = ()) -> Path:
    """Where a picture goes, checked before the work. A name without an ending gets ".png"."""
    path, endings = Path(name), (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", *endings)
    path = path if path.suffix else Path(f"{path}.png")
    if path.suffix.lower() not in endings:
        raise ValueError(f"{path} must end in one of {', '.join(endings)}")
    writing.require_new(path)
    return path


def new_chart_path(name: Path | str) -> Path:
    return new_picture_path(name, (".svg", ".pdf", ".eps", ".ps"))


def _save(figure: Figure, path: Path) -> None:
    with writing.creating(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)


def save_confusion_matrix(matrix: list[list[int]], names: list[str], path: Path) -> None:
    counts = torch.tensor(matrix)
    side = 3 + 0.25 * min(len(names), _MAX_NAMED_CLASSES)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    fractions = counts / counts.sum(1, keepdim=True)
    picture = axes.imshow(fractions.numpy(), cmap="Blues", vmin=0, vmax=1)
    if len(names) <= _MAX_NAMED_CLASSES:
        font = FontProperties(fname=font_file("".join(names)))
        axes.set_xticks(range(len(names)), names, rotation=90, parse_math=False, font=font)
        axes.set_yticks(range(len(names)), names, parse_math=False, font=font)
    axes.set(xlabel="Predicted class", ylabel="True class")
    figure.colorbar(picture, label="Share of the true class's pixels", shrink=0.8)
    _save(figure, path)


def save_curves(curves: dict[str, list[float]], path: Path) -> None:
    """Precision against recall, for each threshold."""
    figure = Figure(figsize=(6.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, (threshold, precision) in enumerate(curves.items()):
        label = f"{threshold}: AP {sum(precision) / len(precision):.3f}"
        recall = torch.linspace(0, 1, len(precision))
        axes.plot(recall, precision, color=colormaps["viridis"](index / len(curves)), label=label)
    axes.set(xlabel="Recall", ylabel="Mean precision over categories", xlim=(0, 1), ylim=(0, 1.02))
    if curves:
        figure.legend(title="Threshold", loc="outside right center", frameon=False)
    _save(figure, path)
