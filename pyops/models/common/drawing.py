"""Pictures of results. Each is [3, H, W] in [0, 1]."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.functional import to_pil_image, to_tensor
from torchvision.utils import draw_keypoints

from pyops.io import rle, writing
from pyops.models.common.objects import corners
from pyops.models.common.task import Record

_MOST_NAMED = 60


def palette(count: int) -> Tensor:
    """[count, 3]. The first ten differ most."""
    rows = torch.arange(count) * 2
    return torch.tensor(colormaps["tab20"]((rows + rows // 20 % 2).numpy() % 20)[:, :3]).float()


def classes_on(photo: Tensor, classes: Tensor, count: int) -> Tensor:
    return torch.lerp(photo, palette(count)[classes].permute(2, 0, 1), 0.55)


def depth_on(photo: Tensor, depth: Tensor) -> Tensor:
    """Near is bright."""
    nearness = (depth.max() - depth) / (depth.max() - depth.min()).clamp(min=1e-12)
    colours = torch.tensor(colormaps["magma"](nearness.numpy(), bytes=True)[..., :3]) / 255
    return torch.lerp(photo, colours.permute(2, 0, 1), 0.8)


def objects_on(photo: Tensor, records: Sequence[Record], skeleton: Sequence[Any] = ()) -> Tensor:
    """COCO records, each in its own colour, with a caption if it has a "name"."""
    photo, size, colours = photo.clone(), (photo.shape[1], photo.shape[2]), palette(len(records))
    largest_first = sorted(zip(records, colours, strict=True), key=lambda pair: -_area(pair[0]))
    for record, colour in largest_first:
        if "segmentation" in record:
            inside = rle.decode(record["segmentation"], size)
            photo[:, inside] = torch.lerp(photo[:, inside], colour[:, None], 0.55)
    width = max(max(size) // 300, 1)
    picture, font = to_pil_image(photo), ImageFont.load_default(max(max(size) // 45, 10))
    pen = ImageDraw.Draw(picture)
    for record, colour in largest_first:
        ink = tuple((colour * 255).int().tolist())
        box = corners([record["bbox"]])[0].clamp(-max(size), 2 * max(size)).tolist()
        pen.rectangle(box, outline=ink, width=width)
        if "name" in record:
            corner = max(box[0], 0) + width, max(box[1], 0)
            caption = f"{record['name']} {record['score']:.2f}"
            pen.rectangle(pen.textbbox(corner, caption, font), ink)
            pen.text(corner, caption, "black", font)
    photo = to_tensor(picture)
    if poses := [record["keypoints"] for record in records if "keypoints" in record]:
        xy = torch.tensor(poses).unflatten(1, (-1, 3))[..., :2]
        photo = draw_keypoints(photo, xy, skeleton, colors="red", radius=width + 1, width=width)
    return photo


def _area(record: Record) -> float:
    return record["bbox"][2] * record["bbox"][3]


def _save(figure: Figure, path: Path) -> None:
    """Under exactly that name, and as a PNG if it has no ending."""
    with writing.creating(path) as file:
        figure.savefig(file, format=path.suffix[1:] or "png", dpi=110)


def save_confusion_matrix(matrix: list[list[int]], names: list[str], path: Path) -> None:
    counts = torch.tensor(matrix)
    side = 3 + 0.25 * min(len(names), _MOST_NAMED)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    fractions = counts / counts.sum(1, keepdim=True)
    picture = axes.imshow(fractions.numpy(), cmap="Blues", vmin=0, vmax=1)
    if len(names) <= _MOST_NAMED:
        axes.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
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
