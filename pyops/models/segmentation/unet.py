"""U-Net (Ronneberger, Fischer and Brox, 2015), with a pretrained contracting path."""

from functools import partial

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from pyops.models.common.backbones import Pyramid, SkipDecoder
from pyops.models.common.model import BACKBONE, Example, Segmenter


def border_weights(objects: Tensor, sigma: float) -> Tensor:
    """exp(-(d1 + d2)^2 / (2 sigma^2)), from each pixel's distances to the two nearest objects.

    `objects` is [H, W]. Each connected region of one value above 0 is an object.
    """
    values, margin = objects.numpy(), int(5 * sigma) + 1
    nearest, second = np.full((2, *values.shape), np.inf)
    for value in np.unique(values[values > 0]):
        regions = ndimage.label(values == value)[0]
        for number, box in enumerate(ndimage.find_objects(regions), 1):
            # Further out than this, an object adds less than 4e-6.
            near = tuple(slice(max(side.start - margin, 0), side.stop + margin) for side in box)
            distance = ndimage.distance_transform_edt(regions[near] != number)
            second[near] = np.minimum(second[near], np.maximum(nearest[near], distance))
            nearest[near] = np.minimum(nearest[near], distance)
    return torch.from_numpy(np.exp(-((nearest + second) ** 2) / (2 * sigma**2))).float()


def _with_borders(border: float, sigma: float, example: Example) -> Example:
    return {**example, "weight": border * border_weights(example["objects"], sigma)}


class UNet(Segmenter):
    """A pixel's weight in the loss is its class's, plus `border` times `border_weights`."""

    def __init__(
        self,
        num_classes: int,
        border: float = 10,
        sigma: float = 5,
        backbone: str = BACKBONE,
        pretrained: bool = True,
        loss: str = "cross_entropy",
    ) -> None:
        super().__init__(num_classes, loss)
        if not (border >= 0 and sigma > 0):
            raise ValueError(f"border must be at least 0 and sigma above 0, got {border}, {sigma}")
        self.backbone = Pyramid(backbone, pretrained, 2)
        self.decoder = SkipDecoder(self.backbone.channels, num_classes)
        weighs_borders = border > 0 and loss in ("cross_entropy", "focal")
        self.prepare = partial(_with_borders, border, sigma) if weighs_borders else None

    def forward(self, photos: Tensor) -> Tensor:
        return self.decoder(self.backbone(photos))
