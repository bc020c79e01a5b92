"""Panoptic FPN (Kirillov et al., 2019): Mask R-CNN, a branch for stuff, and their merging."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import Conv2dNormActivation

import pyops
from pyops.data.crops import boxes_round, cut_photo
from pyops.models._parts import WIDTH, group_norm
from pyops.models._resizing import USUAL_SIZE, nearest
from pyops.models.base import BACKBONE, IGNORED, Detections, Example, at_least, checked
from pyops.models.mask_rcnn import MaskRCNN

_STRIDE = 4
# An object needs this score, and this share of it in view. Stuff needs this share of the photo.
_LEAST_SCORE, _LEAST_VISIBLE, _LEAST_STUFF = 0.5, 0.5, 0.004


def merge(things: Detections, stuff: Tensor, first_stuff: int) -> Detections:
    """One partition of a photo. Higher scores lie in front, and stuff lies behind all things.

    Args:
        things: with bool "masks", [N, H, W].
        stuff: [H, W]: 0 where there is none, and n for the label `first_stuff + n - 1`.

    Returns:
        "ids", [H, W], which is 0 for void and else counts from 1 through the segments' "labels",
        "scores" and "boxes". Stuff scores 1.
    """
    scores, order = things["scores"].sort(descending=True, stable=True)
    count, kinds = len(order), int(stuff.max())
    # Every candidate has a number: first the things, best first, and then the kinds of stuff.
    # Which of them become segments is settled on the device, with no wait for each.
    numbers = torch.zeros_like(stuff, dtype=torch.int64)
    for number, mask in enumerate(things["masks"][order], 1):
        free = mask & (numbers == 0)
        numbers.masked_fill_(free & (free.sum() > _LEAST_VISIBLE * mask.sum()), number)
    numbers = torch.where((numbers == 0) & (stuff > 0), count + stuff.long(), numbers)

    areas = numbers.flatten().bincount(minlength=1 + count + kinds)[1:]
    is_segment = torch.cat([areas[:count] > 0, areas[count:] > _LEAST_STUFF * stuff.numel()])
    segments = is_segment.nonzero()[:, 0]
    stuff_labels = torch.arange(first_stuff, first_stuff + kinds, device=stuff.device)
    return {
        "ids": F.pad(is_segment.cumsum(0) * is_segment, (1, 0))[numbers],
        "labels": torch.cat([things["labels"][order], stuff_labels])[segments],
        "scores": F.pad(scores.float(), (0, kinds), value=1)[segments],
        "boxes": boxes_round(numbers == segments[:, None, None] + 1),
    }


class PanopticFPN(MaskRCNN):
    """Examples also have "stuff", [H, W]: 0 on things, -1 on void, and from 1 on stuff.

    `predict` gives what `merge` does. Stuff's labels follow the `num_classes` of things.
    """

    task, may_be_ready, family = "panoptic", False, "panoptic_"

    def __init__(
        self,
        num_classes: int,
        num_stuff: int,
        size: int = USUAL_SIZE,
        backbone: str = BACKBONE,
        pretrained: bool = True,
    ) -> None:
        at_least(1, num_stuff=num_stuff)
        super().__init__(num_classes, size, backbone, pretrained)
        self.num_classes, self.net.roi_heads.score_thresh = num_classes, _LEAST_SCORE
        self.levels = nn.ModuleList(
            Conv2dNormActivation(WIDTH, WIDTH // 2, norm_layer=group_norm) for _ in range(4)
        )
        self.stuff = nn.Conv2d(WIDTH // 2, num_stuff + 1, 1)
        pyops.patch(self, masks="bool")

    def _stuff_logits(self, maps: dict[str, Tensor]) -> Tensor:
        *finer, fused = [level(maps[str(n)]) for n, level in enumerate(self.levels)]
        for own in reversed(finer):
            fused = own + F.interpolate(fused, own.shape[2:], mode="bilinear")
        return self.stuff(fused)

    def _stuff_loss(self, logits: Tensor, targets: Sequence[Example], images: ImageList) -> Tensor:
        labels = torch.full_like(images.tensors[:, 0], IGNORED, dtype=torch.int64)
        for own, target, size in zip(labels, targets, images.image_sizes, strict=True):
            own[: size[0], : size[1]] = nearest(target["stuff"][None].float(), size)[0]
        return pyops.upsample_cross_entropy(logits, labels, ignore_index=IGNORED)

    def _partition(
        self, things: Detections, logits: Tensor, seen: tuple[int, int], size: torch.Size
    ) -> Detections:
        """`logits` cover the photo as it was `seen`, and its padding."""
        height, width = [side / _STRIDE for side in seen]
        inside = torch.tensor([[0, 0, width, height]], device=logits.device)
        logits = cut_photo(logits, inside, (math.ceil(height), math.ceil(width)))
        stuff = pyops.upsample_argmax(logits, size)[0]
        return merge(things | {"masks": things["masks"][:, 0]}, stuff, self.num_classes + 1)

    def forward(self, photos: Sequence[Tensor], targets: Sequence[Example] | None = None) -> Any:
        sizes = [photo.shape[1:] for photo in checked(photos)]
        images, targets = self.net.transform(photos, targets)
        maps = self.net.backbone(images.tensors)
        proposals, first = self.net.rpn(images, maps, targets)
        found, second = self.net.roi_heads(maps, proposals, images.image_sizes, targets)
        logits = self._stuff_logits(maps)
        if self.training and targets:
            return first | second | {"loss_stuff": self._stuff_loss(logits, targets, images)}
        found = self.net.transform.postprocess(found, images.image_sizes, sizes)
        return list(map(self._partition, found, logits, images.image_sizes, sizes))
