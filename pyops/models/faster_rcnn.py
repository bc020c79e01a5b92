"""Faster R-CNN (Ren et al., 2015) on a feature pyramid (Lin et al., 2017)."""

from typing import Any

from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from pyops.models._parts import WIDTH, FeaturePyramid
from pyops.models._resizing import Resize
from pyops.models._torchvision import FromTorchvision
from pyops.nn import MultiScaleRoIAlign

BINS, _HIDDEN = 7, 512


def pooler(bins: int, size: int) -> MultiScaleRoIAlign:
    return MultiScaleRoIAlign(["0", "1", "2", "3"], bins, 2, canonical_scale=size / 3, aligned=True)


class FasterRCNN(FromTorchvision):
    family = "fasterrcnn_"

    def features(self, backbone: str, pretrained: bool) -> FeaturePyramid:
        return FeaturePyramid(backbone, pretrained, 4)

    def build(self, labels: int, size: int, backbone: str, pretrained: bool) -> Any:
        net = detection.FasterRCNN(
            self.features(backbone, pretrained),
            rpn_anchor_generator=AnchorGenerator(
                [[size / 24 * 2**level] for level in range(5)], [[0.5, 1, 2]] * 5
            ),
            rpn_post_nms_top_n_train=500,
            rpn_post_nms_top_n_test=300,
            box_roi_pool=pooler(BINS, size),
            box_head=TwoMLPHead(WIDTH * BINS**2, _HIDDEN),
            box_predictor=FastRCNNPredictor(_HIDDEN, labels),
            box_batch_size_per_image=128,
        )
        net.transform = Resize(size)
        return net
