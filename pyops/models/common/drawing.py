"""Drawing labels and results on photos. Each picture is [3, H, W] in [0, 1]."""

import colorsys
import math
import textwrap
from collections.abc import Sequence

import torch
from matplotlib import colormaps
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.transforms.functional import to_pil_image, to_tensor

from pyops.io import rle
from pyops.models.common.lettering import Colour, Entry, draw_legend, font_for, one_line, text_size
from pyops.models.common.model import IGNORED
from pyops.models.common.task import Prompts, Record

_OPACITY = 0.55
_BLACK, _WHITE, _GREEN, _RED = (0, 0, 0), (255, 255, 255), (0, 220, 0), (255, 30, 30)


def palette(count: int) -> Tensor:
    """[count, 3] different colours. The first ten differ most."""
    colours = [colormaps["tab20"](index)[:3] for index in [*range(0, 20, 2), *range(1, 20, 2)]]
    for index in range(count - len(colours)):  # Golden-ratio steps keep the hues apart.
        hue, saturation = index * 0.618034 % 1, (1, 0.45, 0.75)[index % 3]
        colours.append(colorsys.hsv_to_rgb(hue, saturation, (1, 0.7)[index % 2]))
    return torch.tensor(colours)[:count].float()


def _ink(colour: Tensor) -> Colour:
    return tuple((colour * 255).round().int().tolist())


def _line_width(picture: Image.Image) -> int:
    return max(max(picture.size) // 300, 1)


def _dot(pen: ImageDraw.ImageDraw, x: float, y: float, radius: int, colour: Colour) -> None:
    pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour, _BLACK)


def with_legend(photo: Tensor, entries: Sequence[Entry]) -> Tensor:
    draw_legend(picture := to_pil_image(photo), entries)
    return to_tensor(picture)


def caption_on(photo: Tensor, caption: str) -> Tensor:
    """Along the bottom, in up to four lines."""
    picture = to_pil_image(photo)
    size, pen = max(text_size(picture), 14), ImageDraw.Draw(picture, "RGBA")
    font = font_for(caption, size)
    letters_per_line = max(
        int(0.9 * picture.width * len(caption) / max(font.getlength(caption), 1)), 8
    )
    text = textwrap.fill(caption, letters_per_line, max_lines=4, placeholder=" ...")
    top = picture.height - pen.multiline_textbbox((0, 0), text, font)[3] - size // 2
    pen.rectangle((0, top - size // 4, *picture.size), (0, 0, 0, 180))
    pen.multiline_text((size // 4, top), text, _WHITE, font)
    return to_tensor(picture)


def classes_on(photo: Tensor, classes: Tensor, count: int) -> Tensor:
    """Tints each pixel by its class. IGNORED pixels get black stripes."""
    tinted = torch.lerp(photo, palette(count)[classes].permute(2, 0, 1), _OPACITY)
    rows, columns = map(torch.arange, classes.shape)
    is_stripe = (rows[:, None] + columns) % 6 < 3
    return tinted.where(classes != IGNORED, photo.masked_fill(is_stripe, 0))


def class_legend(classes: Tensor, names: Sequence[str]) -> list[Entry]:
    """The classes that a map has, largest first."""
    present, areas = classes.unique(return_counts=True)
    colours = palette(len(names))
    return [
        ("ignored", _BLACK) if index == IGNORED else (names[index], _ink(colours[index]))
        for index in present[areas.argsort(descending=True, stable=True)].tolist()
    ]


def depth_on(photo: Tensor, depth: Tensor) -> Tensor:
    """Near is bright. Where the depth is 0 the photo shows."""
    if not (is_measured := depth > 0).any():
        return with_legend(photo, [("no depth", _BLACK)])
    near, far = depth[is_measured].aminmax()

    def colours(values: Tensor) -> Tensor:
        nearness = (far - values) / (far - near).clamp(min=1e-12)
        return torch.tensor(colormaps["magma"](nearness.numpy(), bytes=True)[..., :3]) / 255

    tinted = torch.lerp(photo, colours(depth).permute(2, 0, 1), 0.8).where(is_measured, photo)
    ticks = torch.linspace(near, far, 5)
    names = [f"{tick:.0f}" if far >= 100 else f"{tick:.3g}" for tick in ticks]
    return with_legend(tinted, list(zip(names, map(_ink, colours(ticks)), strict=True)))


def objects_on(photo: Tensor, records: Sequence[Record], colours: Tensor | None = None) -> Tensor:
    """The boxes and masks of COCO records, each in a new colour, with its name and score."""
    photo, size = photo.clone(), (photo.shape[1], photo.shape[2])
    coloured = zip(records, palette(len(records)) if colours is None else colours, strict=True)
    largest_first = sorted(coloured, key=lambda pair: -math.prod(pair[0]["bbox"][2:]))
    for record, colour in largest_first:
        if "segmentation" in record:
            inside = rle.decode(record["segmentation"], size)
            photo[:, inside] = torch.lerp(photo[:, inside], colour[:, None], _OPACITY)
    picture = to_pil_image(photo)
    pen, line = ImageDraw.Draw(picture), _line_width(picture)
    for record, colour in largest_first:
        x, y, width, height = record["bbox"]
        box = [min(max(edge, -max(size)), 2 * max(size)) for edge in (x, y, x + width, y + height)]
        pen.rectangle(box, outline=_ink(colour), width=line)
        if "name" in record:
            score = f" {record['score']:.2f}" if "score" in record else ""
            caption = one_line(record["name"]) + score
            font = font_for(caption, text_size(picture))
            corner = max(min(box[0] + line, size[1] - font.getlength(caption)), 0), max(box[1], 0)
            pen.rectangle(pen.textbbox(corner, caption, font), _ink(colour))
            is_dark = colour @ torch.tensor([0.3, 0.59, 0.11]) < 0.45  # By its luma.
            pen.text(corner, caption, _WHITE if is_dark else _BLACK, font)
    return to_tensor(picture)


def poses_on(photo: Tensor, poses: Tensor, skeleton: Sequence[Sequence[int]]) -> Tensor:
    """[N, K, 3] keypoints, each in its colour. Those whose third number is 0 are left out."""
    picture, colours = to_pil_image(photo), palette(poses.shape[1])
    pen, line = ImageDraw.Draw(picture), _line_width(picture)
    for points in poses.clamp(-max(picture.size), 2 * max(picture.size)).tolist():
        for a, b in skeleton:
            if points[a][2] > 0 and points[b][2] > 0:
                pen.line([*points[a][:2], *points[b][:2]], _WHITE, line)
        for (x, y, visibility), colour in zip(points, colours, strict=True):
            if visibility > 0:
                _dot(pen, x, y, 2 * line + 2, _ink(colour))
    return to_tensor(picture)


def keypoint_legend(names: Sequence[str]) -> list[Entry]:
    return list(zip(names, map(_ink, palette(len(names))), strict=True))


def people_on(
    photo: Tensor, records: Sequence[Record], names: Sequence[str], skeleton: Sequence[list[int]]
) -> Tensor:
    """`objects_on`, with the records' keypoints and a legend of their `names`."""
    if not records:
        return photo
    poses = torch.tensor([record["keypoints"] for record in records]).unflatten(1, (-1, 3))
    poses[..., 2] = 1
    posed = poses_on(objects_on(photo, records), poses, skeleton)
    return with_legend(posed, keypoint_legend(names))


def prompts_on(photo: Tensor, prompts: Prompts, mask: Tensor | None) -> Tensor:
    """The boxes, points and outline of the earlier `mask` that a user gave."""
    picture, legend = to_pil_image(photo), list[Entry]()
    pen, line = ImageDraw.Draw(picture), _line_width(picture)
    if mask is not None:
        shrunk = -torch.max_pool2d(-mask[None].float(), 2 * line + 1, 1, line)[0]
        pen.bitmap((0, 0), to_pil_image(mask.float() - shrunk), "yellow")
        legend.append(("mask prompt", (255, 255, 0)))
    if prompts.boxes is not None:
        for box in prompts.boxes.clamp(-max(picture.size), 2 * max(picture.size)).tolist():
            pen.rectangle(box, outline=_WHITE, width=line + 1)
        legend.append(("box prompt", _WHITE))
    for x, y, is_positive in [] if prompts.points is None else prompts.points.tolist():
        entry = ("point", _GREEN) if is_positive else ("negative point", _RED)
        _dot(pen, x, y, 3 * line + 3, entry[1])
        legend.append(entry)
    draw_legend(picture, list(dict.fromkeys(legend)))
    return to_tensor(picture)
