"""R-CNN (Girshick et al., 2014), on a network that is not fine-tuned."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import box_iou, clip_boxes_to_image

from pyops.models.classical import linear
from pyops.models.classical.regions import RegionClassifier, by_class, nearest_object
from pyops.models.common.model import BACKBONE, Detections, Example

_CODER = BoxCoder((1.0, 1.0, 1.0, 1.0))
# IoU thresholds: for a positive, for a negative, and for training the box regression.
_POSITIVE, _NEGATIVE, _NEAR = 0.7, 0.3, 0.5


class RCNN(RegionClassifier):
    """With `regress`, each box that is found is moved by its class's ridge regression."""

    #: [classes, features + 1, 4].
    regressors: Tensor

    def __init__(
        self,
        num_classes: int,
        most: int = 300,
        side: int = 96,
        regress: bool = True,
        backbone: str = BACKBONE,
        pretrained: bool = True,
    ) -> None:
        super().__init__(num_classes, most, side, backbone, pretrained)
        self.regress = regress
        self.register_buffer("regressors", torch.zeros(0))

    @torch.no_grad()
    def fit(self, examples: Sequence[Example], seed: int) -> None:
        rows = []
        for example in examples:
            objects, labels = example["boxes"], example["labels"]
            boxes = torch.cat([objects, example["proposals"][: self.max_proposals]])
            ious = box_iou(boxes, objects)
            is_near, nearest, near_labels = nearest_object(ious, labels, _NEAR)
            deltas = torch.zeros_like(boxes)
            deltas[is_near] = _CODER.encode_single(objects[nearest], boxes[is_near])
            features = self.describe(self.warped(example["photo"], boxes))
            rows.append((features, by_class(ious, labels, self.num_classes), near_labels, deltas))
        features, ious, labels, deltas = map(torch.cat, zip(*rows, strict=True))
        self.fit_svms(features, ious >= _POSITIVE, ious < _NEGATIVE, seed)
        by_label = [labels == label for label in range(1, self.num_classes + 1)]
        regressors = [linear.ridge(features[mask], deltas[mask], 1) for mask in by_label]
        self.regressors = torch.stack(regressors)

    def detect(self, photo: Tensor, proposals: Tensor) -> Detections:
        features = self.describe(self.warped(photo, proposals))
        indices, classes, scores = self.best(features, proposals)
        boxes = proposals[indices]
        if self.regress and len(boxes):
            deltas = list(map(linear.apply, self.regressors[classes], features[indices]))
            moved = _CODER.decode_single(torch.stack(deltas), boxes)
            boxes = clip_boxes_to_image(moved, photo.shape[1:])
        return {"boxes": boxes, "labels": classes + 1, "scores": scores}
