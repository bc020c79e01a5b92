"""Inputs that several families of cases share."""

import torch
from torch import Tensor

IGNORED = 255
#: A batch of Cityscapes at half size.
STREET = (4, 19, 512, 1024)


def boxes(count: int, height: int, width: int, least: float = 16, most: float = 600) -> Tensor:
    """[count, 4] boxes inside an image, each side uniform between `least` and `most` pixels."""
    image = torch.tensor([width, height])
    sides = torch.minimum(least + torch.rand(count, 2) * (most - least), image)
    corner = torch.rand(count, 2) * (image - sides)
    return torch.cat([corner, corner + sides], dim=1)


def indexed_boxes(count: int, images: int, size: tuple[int, int]) -> Tensor:
    indices = torch.arange(count)[:, None] * images // count
    return torch.cat([indices, boxes(count, *size)], dim=1)


def logits(shape: tuple[int, int, int, int], stride: int) -> Tensor:
    return 3 * torch.randn(*shape[:2], shape[2] // stride, shape[3] // stride)


def labels(shape: tuple[int, int, int, int], ignored: float = 0.05) -> Tensor:
    """Uniform int64 labels for logits of `shape`, of which a share is IGNORED."""
    classes = torch.randint(shape[1], (shape[0], *shape[2:]))
    return classes.masked_fill(torch.rand(classes.shape) < ignored, IGNORED)
