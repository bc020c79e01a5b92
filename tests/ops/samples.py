"""One small call of every op, on which test_rules.py checks what holds for them all."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import pyops


@dataclass(frozen=True)
class Sample:
    #: Takes the tensors, of which the first is floating and may be of any floating type.
    function: Callable
    make: Callable
    differentiable: bool = True

    def tensors(self, backend, dtype=torch.float32):
        torch.manual_seed(0)
        first, *rest = self.make()
        return [tensor.to(backend.device) for tensor in (first.to(dtype), *rest)]


def random_boxes(count, height, width, images=None):
    """Boxes of all sizes, some partly off the image; with a batch index if `images` is given."""
    size = torch.tensor([width, height])
    centre = torch.rand(count, 2) * size
    half = torch.rand(count, 2) ** 2 * size / 2 + 0.1
    boxes = torch.cat([centre - half, centre + half], dim=1)
    if images is None:
        return boxes
    return torch.cat([torch.randint(max(images, 1), (count, 1)), boxes], dim=1)


def _map_and_boxes():
    return torch.randn(2, 24, 13, 18), random_boxes(6, 26, 36, images=2)


def _masks_and_boxes():
    return torch.rand(3, 6, 6), random_boxes(3, 21, 35)


SAMPLES = {
    "roi_align": Sample(
        lambda input, boxes: pyops.roi_align(input, boxes, (3, 2), 0.5, 2), _map_and_boxes
    ),
    "multiscale_roi_align": Sample(
        lambda input, boxes: pyops.multiscale_roi_align(
            [input, input[:, :, ::2, ::2]], boxes, 2, [0.5, 0.25], canonical_scale=56
        ),
        _map_and_boxes,
    ),
    "paste_masks": Sample(
        lambda masks, boxes: pyops.paste_masks(masks, boxes, (21, 35), convention="detectron2"),
        _masks_and_boxes,
        differentiable=False,
    ),
    "paste_probabilities": Sample(
        lambda masks, boxes: pyops.paste_masks(
            masks, boxes, (21, 35), None, convention="torchvision"
        ),
        _masks_and_boxes,
    ),
}
