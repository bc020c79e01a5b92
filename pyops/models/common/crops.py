"""Cropping and augmenting training examples."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import pyops


def cut_photo(photo: Tensor, boxes: Tensor, size: int | tuple[int, int]) -> Tensor:
    """[K, 4] boxes of a [3, H, W] photo, each stretched to `size`. Outside the photo is black."""
    return pyops.roi_align(photo[None], [boxes], size, aligned=True)


def whole_box(image: Tensor) -> Tensor:
    """The box of a whole photo or map, as [1, 4]."""
    return torch.tensor([[0.0, 0, image.shape[-1], image.shape[-2]]])


def centre_square(image: Tensor) -> Tensor:
    """The largest square in the middle of a photo or map, as [1, 4]."""
    height, width = image.shape[-2:]
    side = min(height, width)
    return torch.tensor([[width - side, height - side, width + side, height + side]]) / 2


def squares_round(boxes: Tensor) -> Tensor:
    """The smallest square round each of [N, 4] boxes, with the same centre."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    halves = (boxes[:, 2:] - boxes[:, :2]).amax(dim=1, keepdim=True) / 2
    return torch.cat([centres - halves, centres + halves], dim=1)


def resized(photo: Tensor, size: int | tuple[int, int]) -> Tensor:
    """The whole photo, as a batch of one."""
    return cut_photo(photo, whole_box(photo).to(photo), size)


def scaled(size: Sequence[float], longest: float) -> tuple[int, int]:
    """`size`, scaled so that its longer side is `longest`."""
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


def mask_boxes(masks: Tensor) -> Tensor:
    """The outer edges of the pixels of [N, H, W] bool masks, or zeros for an empty one."""
    lines = [masks.any(dim=dim).byte() for dim in (1, 2)]
    first = [line.argmax(dim=1) for line in lines]
    last = [line.shape[1] - line.flip(1).argmax(dim=1) for line in lines]
    return torch.stack(first + last, dim=1).float() * lines[0].amax(dim=1, keepdim=True)


def random_box(size: tuple[int, ...], height: float, width: float, rng: random.Random) -> Tensor:
    """A box inside an image of `size`. Along an axis where it is larger, it covers the image."""
    x, y = rng.random() * (size[1] - width), rng.random() * (size[0] - height)
    return torch.tensor([x, y, x + width, y + height])


def jitter_colours(photo: Tensor, rng: random.Random) -> Tensor:
    """Changes brightness, contrast and tint at random."""
    tint = torch.tensor([rng.uniform(0.93, 1.07) for _ in range(3)])[:, None, None]
    contrasted = torch.lerp(photo.mean(), photo, rng.uniform(0.75, 1.3))
    return (contrasted * (tint * rng.uniform(0.75, 1.3))).clamp(0, 1)


def random_flip(maps: dict[str, Tensor], rng: random.Random) -> dict[str, Tensor]:
    return {key: image.flip(-1) for key, image in maps.items()} if rng.random() < 0.5 else maps


@dataclass(frozen=True)
class View:
    """A crop, resize and flip that is applied alike to a photo, its maps, points and boxes."""

    region: Tensor
    size: tuple[int, int]
    is_mirrored: bool = False

    @classmethod
    def whole(cls, size: Sequence[int], longest: int) -> "View":
        """The whole photo, scaled down if it is larger than `longest`."""
        region = torch.tensor([0.0, 0, size[1], size[0]])
        return cls(region, scaled(size, min(longest, max(size))))

    @classmethod
    def random(cls, size: Sequence[int], longest: int, rng: random.Random) -> "View":
        zoom = rng.uniform(0.7, 1.3)
        region = random_box(tuple(size), size[0] * zoom, size[1] * zoom, rng)
        return cls(region, cls.whole(size, longest).size, rng.random() < 0.5)

    def _flipped(self, image: Tensor) -> Tensor:
        return image.flip(-1) if self.is_mirrored else image

    def photo(self, photo: Tensor) -> Tensor:
        return self._flipped(cut_photo(photo, self.region[None], self.size)[0])

    def map(self, values: Tensor, outside: float) -> Tensor:
        return self._flipped(cut_map(values, self.region, self.size, outside))

    def points(self, xy: Tensor) -> Tensor:
        fractions = (xy - self.region[:2]) / (self.region[2:] - self.region[:2])
        if self.is_mirrored:
            fractions[..., 0] = 1 - fractions[..., 0]
        return fractions * torch.tensor(self.size[::-1])

    def boxes(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The boxes clipped to the view, and whether at least a quarter of each is visible."""
        corners = self.points(boxes.view(-1, 2, 2)).sort(dim=1).values
        inside = corners.clamp(min=0).minimum(torch.tensor(self.size[::-1]))
        sides = inside.diff(dim=1)[:, 0]
        is_visible = 4 * sides.prod(dim=1) >= corners.diff(dim=1)[:, 0].prod(dim=1)
        return inside.flatten(1), is_visible & (sides > 0.01).all(dim=1)
