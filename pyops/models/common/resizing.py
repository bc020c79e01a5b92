"""Resizing photos to a detector's input size, and its results back to the photos'."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection import transform

from pyops.models.common.crops import scaled
from pyops.models.common.model import STRIDE, Example

DEFAULT_SIZE = 640


class Resize(transform.GeneralizedRCNNTransform):
    """The longer side becomes `size`, or with `square` both do. The backbone normalises.

    Unlike torchvision's transform, this one antialiases.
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
        resizers = {
            "boxes": lambda boxes: transform.resize_boxes(boxes, old, new),
            "keypoints": lambda points: transform.resize_keypoints(points, old, new),
            "masks": lambda masks: nearest(masks.byte(), new),
        }
        image = F.interpolate(image[None], new, mode="bilinear", antialias=True)[0]
        resized = {k: resize(target[k]) for k, resize in resizers.items() if target and k in target}
        return image, target and target | resized


def nearest(maps: Tensor, size: Sequence[int]) -> Tensor:
    """[N, H, W] maps at another size."""
    return F.interpolate(maps[:, None], tuple(size), mode="nearest-exact")[:, 0]
