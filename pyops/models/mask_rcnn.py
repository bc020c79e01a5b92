"""Mask R-CNN (He et al., 2017)."""

from typing import Any

from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor

from pyops.models._parts import WIDTH, group_norm
from pyops.models.faster_rcnn import FasterRCNN, pooler


class MaskRCNN(FasterRCNN):
    """Examples also have "masks", [N, H, W]."""

    task, family = "instances", "maskrcnn_"

    def build(self, labels: int, size: int, backbone: str, pretrained: bool) -> Any:
        net = super().build(labels, size, backbone, pretrained)
        net.roi_heads.mask_roi_pool = pooler(14, size)
        net.roi_heads.mask_head = MaskRCNNHeads(WIDTH, [WIDTH] * 4, 1, group_norm)
        net.roi_heads.mask_predictor = MaskRCNNPredictor(WIDTH, WIDTH, labels)
        return net
