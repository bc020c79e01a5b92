"""Cutting and varying training examples."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import pyops


def cut_photo(photo: Tensor, boxes: Tensor, size: int | tuple[int, int]) -> Tensor:
    """[K, 4] boxes of a [3, H, W] photo, each stretched to `size`. Outside the photo is black."""
    return pyops.roi_align(photo[None], [boxes], size, aligned=True)


def resized(photo: Tensor, size: int | tuple[int, int]) -> Tensor:
    """The whole photo, as a batch of one."""
    return cut_photo(photo, photo.new_tensor([[0, 0, photo.shape[2], photo.shape[1]]]), size)


def scaled(size: Sequence[float], longest: float) -> tuple[int, int]:
    """(H, W) in the proportions of `size`."""
    height, width = [max(round(side * longest / max(size)), 1) for side in size]
    return height, width


def cut_map(values: Tensor, box: Tensor, size: int | tuple[int, int], outside: float) -> Tensor:
    """The nearest value of an [H, W] map at each pixel of `cut_photo`."""
    height, width = (size, size) if isinstance(size, int) else size
    x, y = [
        (low + (torch.arange(side) + 0.5) / side * (high - low)).floor().long()
        for low, high, side in zip(box[:2], box[2:], (width, height), strict=True)
    ]
    rows, columns = y.clamp(0, values.shape[0] - 1), x.clamp(0, values.shape[1] - 1)
    return values[rows][:, columns].where((rows == y)[:, None] & (columns == x), outside)


def boxes_round(masks: Tensor) -> Tensor:
    """The outer edges of the pixels of [N, H, W] bool masks, or zeros for an empty one."""
    lines = [masks.any(dim=dim).byte() for dim in (1, 2)]
    first = [line.argmax(dim=1) for line in lines]
    last = [line.shape[1] - line.flip(1).argmax(dim=1) for line in lines]
    return torch.stack(first + last, dim=1).float() * lines[0].amax(dim=1, keepdim=True)


def random_box(size: tuple[int, ...], height: float, width: float, chance: random.Random) -> Tensor:
    """Anywhere inside a map of `size`, or round it where it is the larger."""
    x, y = chance.random() * (size[1] - width), chance.random() * (size[0] - height)
    return torch.tensor([x, y, x + width, y + height])


def recoloured(photo: Tensor, chance: random.Random) -> Tensor:
    """With other brightness, contrast and tint."""
    tint = torch.tensor([chance.uniform(0.93, 1.07) for _ in range(3)])[:, None, None]
    contrasted = torch.lerp(photo.mean(), photo, chance.uniform(0.75, 1.3))
    return (contrasted * (tint * chance.uniform(0.75, 1.3))).clamp(0, 1)


def perhaps_mirrored(maps: dict[str, Tensor], chance: random.Random) -> dict[str, Tensor]:
    return {key: own.flip(-1) for key, own in maps.items()} if chance.random() < 0.5 else maps


@dataclass(frozen=True)
class View:
    """A region of a photo as a picture of `size`, and whatever lies on the photo, moved with it."""

    region: Tensor
    size: tuple[int, int]
    is_mirrored: bool = False

    @classmethod
    def whole(cls, size: Sequence[int], longest: int) -> "View":
        """Scaled down if it is larger than `longest`."""
        region = torch.tensor([0.0, 0, size[1], size[0]])
        return cls(region, scaled(size, min(longest, max(size))))

    @classmethod
    def random(cls, size: Sequence[int], longest: int, chance: random.Random) -> "View":
        zoom = chance.uniform(0.7, 1.3)
        region = random_box(tuple(size), size[0] * zoom, size[1] * zoom, chance)
        return cls(region, cls.whole(size, longest).size, chance.random() < 0.5)

    def _turned(self, picture: Tensor) -> Tensor:
        return picture.flip(-1) if self.is_mirrored else picture

    def photo(self, photo: Tensor) -> Tensor:
        return self._turned(cut_photo(photo, self.region[None], self.size)[0])

    def map(self, values: Tensor, outside: float) -> Tensor:
        return self._turned(cut_map(values, self.region, self.size, outside))

    def points(self, xy: Tensor) -> Tensor:
        shares = (xy - self.region[:2]) / (self.region[2:] - self.region[:2])
        if self.is_mirrored:
            shares[..., 0] = 1 - shares[..., 0]
        return shares * torch.tensor(self.size[::-1])

    def boxes(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Each box's part that is in view, and whether that is at least a quarter of it."""
        corners = self.points(boxes.view(-1, 2, 2)).sort(dim=1).values
        inside = corners.clamp(min=0).minimum(torch.tensor(self.size[::-1]))
        sides = inside.diff(dim=1)[:, 0]
        is_seen = 4 * sides.prod(dim=1) >= corners.diff(dim=1)[:, 0].prod(dim=1)
        return inside.flatten(1), is_seen & (sides > 0.01).all(dim=1)
