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
from pyops.models.common.backbones import WIDTH, group_norm
from pyops.models.common.crops import cut_photo, mask_boxes
from pyops.models.common.model import BACKBONE, IGNORED, Detections, Example, at_least, checked
from pyops.models.common.resizing import DEFAULT_SIZE, nearest
from pyops.models.detection.rcnn import MaskRCNN

_STRIDE = 4
# An object needs this score, and this share of it in view. Stuff needs this share of the photo.
_MIN_SCORE, _MIN_VISIBLE, _MIN_STUFF_AREA = 0.5, 0.5, 0.004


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
    count, num_stuff = len(order), int(stuff.max())
    # Every candidate has a number: first the things, best first, and then the kinds of stuff.
    # The loop has no data-dependent branch, so it never synchronises with a GPU.
    candidates = torch.zeros_like(stuff, dtype=torch.int64)
    for number, mask in enumerate(things["masks"][order], 1):
        free = mask & (candidates == 0)
        candidates.masked_fill_(free & (free.sum() > _MIN_VISIBLE * mask.sum()), number)
    candidates = torch.where((candidates == 0) & (stuff > 0), count + stuff.long(), candidates)

    areas = candidates.flatten().bincount(minlength=1 + count + num_stuff)[1:]
    is_segment = torch.cat([areas[:count] > 0, areas[count:] > _MIN_STUFF_AREA * stuff.numel()])
    segments = is_segment.nonzero()[:, 0]
    stuff_labels = torch.arange(first_stuff, first_stuff + num_stuff, device=stuff.device)
    return {
        "ids": F.pad(is_segment.cumsum(0) * is_segment, (1, 0))[candidates],
        "labels": torch.cat([things["labels"][order], stuff_labels])[segments],
        "scores": F.pad(scores.float(), (0, num_stuff), value=1)[segments],
        "boxes": mask_boxes(candidates == segments[:, None, None] + 1),
    }


class PanopticFPN(MaskRCNN):
    """Examples also have "stuff", [H, W]: 0 on things, -1 on void, and from 1 on stuff.

    `predict` gives what `merge` does. Stuff's labels follow the `num_classes` of things.
    """

    family = "panoptic_"

    def __init__(
        self,
        num_classes: int,
        num_stuff: int,
        size: int = DEFAULT_SIZE,
        backbone: str = BACKBONE,
        pretrained: bool = True,
    ) -> None:
        at_least(1, num_stuff=num_stuff)
        super().__init__(num_classes, size, backbone, pretrained)
        self.num_classes, self.net.roi_heads.score_thresh = num_classes, _MIN_SCORE
        self.levels = nn.ModuleList(
            Conv2dNormActivation(WIDTH, WIDTH // 2, norm_layer=group_norm) for _ in range(4)
        )
        self.stuff = nn.Conv2d(WIDTH // 2, num_stuff + 1, 1)
        pyops.patch(self, masks="bool")

    def _stuff_logits(self, maps: dict[str, Tensor]) -> Tensor:
        *finer, fused = [level(maps[str(n)]) for n, level in enumerate(self.levels)]
        for features in reversed(finer):
            fused = features + F.interpolate(fused, features.shape[2:], mode="bilinear")
        return self.stuff(fused)

    def _stuff_loss(self, logits: Tensor, targets: Sequence[Example], images: ImageList) -> Tensor:
        labels = torch.full_like(images.tensors[:, 0], IGNORED, dtype=torch.int64)
        for padded, target, size in zip(labels, targets, images.image_sizes, strict=True):
            padded[: size[0], : size[1]] = nearest(target["stuff"][None].float(), size)[0]
        return pyops.upsample_cross_entropy(logits, labels, ignore_index=IGNORED)

    def _partition(
        self, things: Detections, logits: Tensor, input_size: tuple[int, int], size: torch.Size
    ) -> Detections:
        """`logits` cover the resized photo, of `input_size`, and its padding."""
        height, width = [side / _STRIDE for side in input_size]
        inside = torch.tensor([[0, 0, width, height]], device=logits.device)
        logits = cut_photo(logits, inside, (math.ceil(height), math.ceil(width)))
        stuff = pyops.upsample_argmax(logits, size)[0]
        return merge(things | {"masks": things["masks"][:, 0]}, stuff, self.num_classes + 1)

    def forward(self, photos: Sequence[Tensor], targets: Sequence[Example] | None = None) -> Any:
        sizes = [photo.shape[1:] for photo in checked(photos)]
        images, targets = self.net.transform(photos, targets)
        maps = self.net.backbone(images.tensors)
        proposals, rpn_losses = self.net.rpn(images, maps, targets)
        found, roi_losses = self.net.roi_heads(maps, proposals, images.image_sizes, targets)
        logits = self._stuff_logits(maps)
        if self.training and targets:
            stuff_loss = self._stuff_loss(logits, targets, images)
            return rpn_losses | roi_losses | {"loss_stuff": stuff_loss}
        found = self.net.transform.postprocess(found, images.image_sizes, sizes)
        return list(map(self._partition, found, logits, images.image_sizes, sizes))
