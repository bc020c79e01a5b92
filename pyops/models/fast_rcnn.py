"""Fast R-CNN (Girshick, 2015): RoIPool on boxes that are given."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torchvision.models.detection.transform import resize_boxes

import pyops
from pyops.models._parts import FeaturePyramid
from pyops.models._resizing import USUAL_SIZE
from pyops.models.base import BACKBONE, Detections, Example, checked, checked_boxes
from pyops.models.faster_rcnn import BINS, FasterRCNN

_STRIDE = 8


class _Pooler(nn.Module):
    def forward(self, maps: dict[str, Tensor], boxes: list[Tensor], sizes: Any) -> Tensor:
        return pyops.roi_pool(maps["0"], boxes, BINS, 1 / _STRIDE)


class FastRCNN(FasterRCNN):
    """Examples also have "proposals", [P, 4], and `predict` takes those of each photo."""

    takes_proposals, may_be_ready, family = True, False, "fastrcnn_"

    def __init__(
        self,
        num_classes: int,
        size: int = USUAL_SIZE,
        backbone: str = BACKBONE,
        pretrained: bool = True,
    ) -> None:
        super().__init__(num_classes, size, backbone, pretrained)

    def features(self, backbone: str, pretrained: bool) -> FeaturePyramid:
        return FeaturePyramid(backbone, pretrained, _STRIDE, finest_only=True)

    def build(self, labels: int, size: int, backbone: str, pretrained: bool) -> Any:
        net = super().build(labels, size, backbone, pretrained)
        net.rpn, net.roi_heads.box_roi_pool = None, _Pooler()
        return net

    def forward(
        self,
        photos: Sequence[Tensor],
        targets: Sequence[Example] | None = None,
        proposals: Sequence[Tensor] = (),
    ) -> Any:
        sizes = [photo.shape[1:] for photo in checked(photos)]
        given = [own["proposals"] for own in targets] if targets else proposals
        images, targets = self.net.transform(photos, targets)
        boxes = list(
            map(resize_boxes, checked_boxes(given, len(photos)), sizes, images.image_sizes)
        )
        maps = self.net.backbone(images.tensors)
        found, losses = self.net.roi_heads(maps, boxes, images.image_sizes, targets)
        return losses or self.net.transform.postprocess(found, images.image_sizes, sizes)

    def predict(
        self, photos: Sequence[Tensor], proposals: Sequence[Tensor] = ()
    ) -> list[Detections]:
        return self(photos, None, proposals)
