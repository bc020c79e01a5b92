"""Keypoint R-CNN (He et al., 2017)."""

from pathlib import Path
from typing import Any

from torchvision.models.detection.keypoint_rcnn import KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads

from pyops.models._parts import WIDTH, group_norm
from pyops.models.base import BACKBONE, at_least
from pyops.models.faster_rcnn import FasterRCNN, pooler


class KeypointRCNN(FasterRCNN):
    """Of one class. Examples also have "keypoints", [N, K, 3]: x, y, and 0 if it is unlabelled."""

    task, family = "keypoints", "keypointrcnn_"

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
        if self.is_ready and len(self.keypoint_names) != num_keypoints:
            self.keypoint_names = list(map(str, range(num_keypoints)))

    def build(self, labels: int, size: int, backbone: str, pretrained: bool) -> Any:
        net = super().build(labels, size, backbone, pretrained)
        net.roi_heads.keypoint_roi_pool = pooler(14, size)
        net.roi_heads.keypoint_head = MaskRCNNHeads(WIDTH, [WIDTH] * 4, 1, group_norm)
        net.roi_heads.keypoint_predictor = KeypointRCNNPredictor(WIDTH, **self.head_options)
        return net
