"""Bringing photos of any size to a detector's, and its results back."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection import transform

from pyops.data.crops import scaled
from pyops.models.base import STRIDE, Example

USUAL_SIZE = 640


class Resize(transform.GeneralizedRCNNTransform):
    """The longer side becomes `size`, or with `square` both do. The backbone normalises.

    Torchvision's own resizing reads only a few of a large photo's pixels.
    """

    def __init__(self, size: int, square: bool = False) -> None:
        if size < 2 * STRIDE or size % STRIDE:
            raise ValueError(f"size must be a multiple of {STRIDE} from {2 * STRIDE}, got {size}")
        super().__init__(size, size, [0.0] * 3, [1.0] * 3, STRIDE)
        self.size, self.square = size, square

    def resize(self, image: Tensor, target: Example | None = None) -> tuple[Tensor, Example | None]:
        old = image.shape[1:]
        new = (self.size, self.size) if self.square else scaled(old, self.size)
        if new == old:
            return image, target
        moves = {
            "boxes": lambda boxes: transform.resize_boxes(boxes, old, new),
            "keypoints": lambda points: transform.resize_keypoints(points, old, new),
            "masks": lambda masks: nearest(masks.byte(), new),
        }
        image = F.interpolate(image[None], new, mode="bilinear", antialias=True)[0]
        return image, target and target | {k: f(target[k]) for k, f in moves.items() if k in target}


def nearest(maps: Tensor, size: Sequence[int]) -> Tensor:
    """[N, H, W] maps at another size."""
    return F.interpolate(maps[:, None], tuple(size), mode="nearest-exact")[:, 0]
