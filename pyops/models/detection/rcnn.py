"""Fast R-CNN (Girshick, 2015), Faster R-CNN (Ren et al., 2015) and Mask R-CNN (He et al., 2017).

Each stands on a feature pyramid (Lin et al., 2017).
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.transform import resize_boxes

import pyops
from pyops.models.common.backbones import WIDTH, FeaturePyramid, group_norm
from pyops.models.common.model import (
    BACKBONE,
    Detections,
    Example,
    at_least,
    checked,
    checked_boxes,
)
from pyops.models.common.resizing import DEFAULT_SIZE, Resize
from pyops.models.detection.torchvision_detector import FromTorchvision
from pyops.nn import MultiScaleRoIAlign

_BINS, _HIDDEN, _FAST_RCNN_STRIDE = 7, 512, 8


def _roi_align(bins: int, size: int) -> MultiScaleRoIAlign:
    return MultiScaleRoIAlign(["0", "1", "2", "3"], bins, 2, canonical_scale=size / 3, aligned=True)


class FasterRCNN(FromTorchvision):
    family = "fasterrcnn_"

    def features(self, backbone: str, pretrained: bool) -> FeaturePyramid:
        return FeaturePyramid(backbone, pretrained, 4)

    def build(self, num_labels: int, size: int, backbone: str, pretrained: bool) -> Any:
        anchor_sizes = [[size / 24 * 2**level] for level in range(5)]
        net = detection.FasterRCNN(
            self.features(backbone, pretrained),
            rpn_anchor_generator=AnchorGenerator(anchor_sizes, [[0.5, 1, 2]] * 5),
            rpn_post_nms_top_n_train=500,
            rpn_post_nms_top_n_test=300,
            box_roi_pool=_roi_align(_BINS, size),
            box_head=TwoMLPHead(WIDTH * _BINS**2, _HIDDEN),
            box_predictor=FastRCNNPredictor(_HIDDEN, num_labels),
            box_batch_size_per_image=128,
        )
        net.transform = Resize(size)
        return net


class MaskRCNN(FasterRCNN):
    """Examples also have "masks", [N, H, W]."""

    family = "maskrcnn_"

    def build(self, num_labels: int, size: int, backbone: str, pretrained: bool) -> Any:
        net = super().build(num_labels, size, backbone, pretrained)
        net.roi_heads.mask_roi_pool = _roi_align(14, size)
        net.roi_heads.mask_head = MaskRCNNHeads(WIDTH, [WIDTH] * 4, 1, group_norm)
        net.roi_heads.mask_predictor = MaskRCNNPredictor(WIDTH, WIDTH, num_labels)
        return net


class KeypointRCNN(FasterRCNN):
    """Of one class. Examples also have "keypoints", [N, K, 3]: x, y, and 0 if it is unlabelled."""

    family = "keypointrcnn_"

    def __init__(
        self,
        num_keypoints: int = 17,
        size: int | None = None,
        backbone: str = BACKBONE,
        pretrained: bool = True,
        weights: Path | str | None = None,
    ) -> None:
        at_least(1, num_keypoints=num_keypoints)
        self.head_options = {"num_keypoints": num_keypoints}
        super().__init__(1, size, backbone, pretrained, weights)
        if self.has_all_weights and len(self.keypoint_names) != num_keypoints:
            self.keypoint_names = list(map(str, range(num_keypoints)))

    def build(self, num_labels: int, size: int, backbone: str, pretrained: bool) -> Any:
        net = super().build(num_labels, size, backbone, pretrained)
        net.roi_heads.keypoint_roi_pool = _roi_align(14, size)
        net.roi_heads.keypoint_head = MaskRCNNHeads(WIDTH, [WIDTH] * 4, 1, group_norm)
        net.roi_heads.keypoint_predictor = KeypointRCNNPredictor(WIDTH, **self.head_options)
        return net


class _RoIPool(nn.Module):
    def forward(self, maps: dict[str, Tensor], boxes: list[Tensor], sizes: Any) -> Tensor:
        return pyops.roi_pool(maps["0"], boxes, _BINS, 1 / _FAST_RCNN_STRIDE)


class FastRCNN(FasterRCNN):
    """Examples also have "proposals", [P, 4], and `predict` takes those of each photo."""

    family = "fastrcnn_"

    def __init__(
        self,
        num_classes: int,
        size: int = DEFAULT_SIZE,
        backbone: str = BACKBONE,
        pretrained: bool = True,
    ) -> None:
        super().__init__(num_classes, size, backbone, pretrained)

    def features(self, backbone: str, pretrained: bool) -> FeaturePyramid:
        return FeaturePyramid(backbone, pretrained, _FAST_RCNN_STRIDE, finest_only=True)

    def build(self, num_labels: int, size: int, backbone: str, pretrained: bool) -> Any:
        net = super().build(num_labels, size, backbone, pretrained)
        net.rpn, net.roi_heads.box_roi_pool = None, _RoIPool()
        return net

    def forward(
        self,
        photos: Sequence[Tensor],
        targets: Sequence[Example] | None = None,
        proposals: Sequence[Tensor] = (),
    ) -> Any:
        sizes = [photo.shape[1:] for photo in checked(photos)]
        given = [target["proposals"] for target in targets] if targets else proposals
        given = checked_boxes(given, len(photos))
        images, targets = self.net.transform(photos, targets)
        boxes = list(map(resize_boxes, given, sizes, images.image_sizes))
        maps = self.net.backbone(images.tensors)
        found, losses = self.net.roi_heads(maps, boxes, images.image_sizes, targets)
        return losses or self.net.transform.postprocess(found, images.image_sizes, sizes)

    def predict(
        self, photos: Sequence[Tensor], proposals: Sequence[Tensor] = ()
    ) -> list[Detections]:
        return self(photos, None, proposals)
