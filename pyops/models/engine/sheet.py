"""One picture of some examples with their labels drawn, as the model gets them."""

import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.ops import box_convert
from torchvision.transforms.functional import to_pil_image

import pyops
from pyops.io import writing
from pyops.models.common import crops, drawing, lettering
from pyops.models.common.model import Example
from pyops.models.common.resizing import nearest
from pyops.models.common.task import TrainingData, rows_of, training_samples

_COLUMNS, _MAX_EXAMPLES = 4, 12
# In pixels: a tile's side, and the height of the file name above it.
_SIDE, _CAPTION = 384, 22


def _objects_on(photo: Tensor, example: Example, scale: Tensor, names: list[str]) -> Tensor:
    def xywh(boxes: Tensor) -> list[list[float]]:
        return box_convert(boxes * scale.repeat(2), "xyxy", "xywh").tolist()

    labels = example["labels"].tolist()
    records = rows_of(bbox=xywh(example["boxes"]), name=[names[label - 1] for label in labels])
    if "masks" in example:
        masks = nearest(example["masks"].byte(), photo.shape[1:]).bool()
        for record, mask in zip(records, pyops.encode_rle(masks), strict=True):
            record["segmentation"] = mask
    records += [{"bbox": box, "name": "(crowd)"} for box in xywh(example["crowds"])]
    return drawing.objects_on(photo, records)


def draw_example(data: Any, example: dict[str, Any]) -> tuple[Tensor, list[lettering.Entry]]:
    """Whichever labels the example has, and the keypoints' legend if it has keypoints."""
    size, names = crops.scaled(example["photo"].shape[1:], _SIDE), data.output_names()
    photo = F.interpolate(example["photo"][None], size, mode="bilinear", antialias=True)[0]
    photo, extent = photo.clamp(0, 1), torch.tensor(size[::-1])
    scale = extent / torch.tensor(example["photo"].shape[:0:-1])

    def resized(key: str) -> Tensor:
        return nearest(example[key][None].float(), size)[0]

    if "stuff" in example:
        stuff, stuff_names = resized("stuff").long(), ["(things)", *data.stuff_names]
        photo = drawing.classes_on(photo, stuff, len(stuff_names))
        photo = _objects_on(photo, example, scale, names)
        photo = drawing.with_legend(photo, drawing.class_legend(stuff, stuff_names))
    elif "boxes" in example:
        photo = _objects_on(photo, example, scale, names)
    elif "labels" in example:
        classes = resized("labels").long()
        photo = drawing.classes_on(photo, classes, len(names))
        photo = drawing.with_legend(photo, drawing.class_legend(classes, names))
    elif "depth" in example:
        photo = drawing.depth_on(photo, resized("depth"))
    elif text := example.get("caption", example.get("name")):
        photo = drawing.caption_on(photo, text)
    if "keypoints" not in example:
        return photo, []
    if "visible" in example:  # One person, in fractions of the crop.
        poses = torch.cat([example["keypoints"] * extent, example["visible"][:, None]], dim=1)[None]
    else:
        poses = example["keypoints"] * F.pad(scale, (0, 1), value=1)
    legend = drawing.keypoint_legend(names[-poses.shape[1] :])
    return drawing.poses_on(photo, poses, data.skeleton), legend


def draw_sheet(data: TrainingData, samples: Sequence[Any]) -> Image.Image:
    """Examples from evenly spaced samples, each under its photo's name."""
    samples = training_samples(data, samples)
    count = min(len(samples), _MAX_EXAMPLES)
    chosen = [samples[index * len(samples) // count] for index in range(count)]
    drawn = [draw_example(data, data.example(x, random.Random(n))) for n, x in enumerate(chosen)]
    legend, columns = drawn[0][1], min(count, _COLUMNS)
    row_height = max(tile.shape[1] for tile, _ in drawn) + _CAPTION
    height = math.ceil(count / columns) * row_height + (3 * _CAPTION if legend else 0)
    sheet = Image.new("RGB", (columns * (_SIDE + 4), height), (40, 40, 40))
    for index, (sample, (tile, _)) in enumerate(zip(chosen, drawn, strict=True)):
        x, y = index % columns * (_SIDE + 4), index // columns * row_height
        name = lettering.one_line(sample.photo.path.name)[-48:]
        ImageDraw.Draw(sheet).text((x + 2, y + 4), name, "white", lettering.font_for(name, 13))
        sheet.paste(to_pil_image(tile), (x, y + _CAPTION))
    lettering.draw_legend(sheet, legend, 13)
    return sheet


def save_sheet(sheet: Image.Image, path: Path) -> None:
    with writing.creating(path) as file:
        sheet.save(file, Image.registered_extensions()[path.suffix.lower()])
