"""Inputs that several families of cases share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pyops.ops._arguments import sum_dtype

Shape = tuple[int, int, int, int]

IGNORED = 255
#: A batch of Cityscapes at half size.
STREET = (4, 19, 512, 1024)
#: The number of objects that clustered boxes are centred on.
_CLUSTERS = 12


def boxes(
    count: int,
    height: int,
    width: int,
    min_side: float = 16,
    max_side: float = 600,
    *,
    clustered: bool = False,
) -> Tensor:
    """[count, 4] boxes inside an image, each side uniform from `min_side` to `max_side` pixels."""
    image = torch.tensor([width, height])
    if clustered:
        objects = boxes(_CLUSTERS, height, width, min_side, max_side)[
            torch.randint(_CLUSTERS, (count,))
        ]
        jitter = (torch.rand(count, 4) - 0.5) * 0.4 * (objects[:, 2:] - objects[:, :2]).repeat(1, 2)
        return (objects + jitter).clamp(min=0).minimum(image.repeat(2))
    sides = torch.minimum(min_side + torch.rand(count, 2) * (max_side - min_side), image)
    corner = torch.rand(count, 2) * (image - sides)
    return torch.cat([corner, corner + sides], dim=1)


def scaled_boxes(count: int, size: tuple[int, int], clustered: bool = False) -> Tensor:
    """Boxes of 16 to 600 px on an image 800 px high, and in proportion on any other."""
    return boxes(count, *size, size[0] / 50, size[0] * 0.75, clustered=clustered)


def indexed_boxes(count: int, images: int, size: tuple[int, int], clustered: bool) -> Tensor:
    indices = torch.arange(count)[:, None] * images // count
    return torch.cat([indices, scaled_boxes(count, size, clustered)], dim=1)


def boxes_around_objects(count: int, size: tuple[int, int], objects: int, side: float) -> Tensor:
    """Proposals for a few objects of about `side` pixels, as a detector's heads get them."""
    sources = boxes(objects, *size, 0.8 * side, 1.2 * side)[torch.randint(objects, (count,))]
    jitter = (torch.rand(count, 4) - 0.5) * 0.3 * side
    return (sources + jitter).clamp(min=0).minimum(torch.tensor(size[::-1]).repeat(2))


def beside(coordinates: Tensor, features: Tensor) -> Tensor:
    """Moves coordinates to the features' device, as float32, or float64 if the features are."""
    return coordinates.to(features.device, sum_dtype(features))


def logits(shape: Shape, stride: float) -> Tensor:
    return torch.randn(*shape[:2], *[max(int(side / stride), 1) for side in shape[2:]]).mul_(3)


def ignore_index(classes: int) -> int:
    return IGNORED if classes <= IGNORED else -100


def labels(shape: Shape, ignored_fraction: float = 0.05, maps: Sequence[Tensor] = ()) -> Tensor:
    """int64 labels for logits of `shape`, with a fraction set to the ignore index.

    They are uniform noise, or a random choice of `maps`, resized and modulo the number of classes.
    """
    if maps:
        chosen = [maps[i][None, None].float() for i in torch.randint(len(maps), (shape[0],))]
        classes = torch.cat([F.interpolate(m, shape[2:])[0] for m in chosen]).long() % shape[1]
    else:
        classes = torch.randint(shape[1], (shape[0], *shape[2:]))
    # With `maps`, whole regions are ignored, as in real data. Otherwise single pixels are.
    noise = (
        F.interpolate(torch.rand(shape[0], 1, 16, 16), shape[2:])[:, 0]
        if maps
        else torch.rand(classes.shape)
    )
    return classes.masked_fill(noise < ignored_fraction, ignore_index(shape[1]))


def scenes() -> list[Tensor]:
    """Label maps of smooth regions, in which the first classes are much the commonest."""
    scores = torch.randn(4, 12, 6, 8) - torch.arange(12.0)[:, None, None] / 4
    return list(F.interpolate(scores, (192, 256), mode="bicubic").argmax(dim=1))
