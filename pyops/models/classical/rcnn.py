"""R-CNN (Girshick et al., 2014), on a network that is not fine-tuned."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import box_iou, clip_boxes_to_image

from pyops.models.base import BACKBONE, Detections, Example
from pyops.models.classical import _svm
from pyops.models.classical._regions import RegionClassifier, by_class, nearest_object

_CODER = BoxCoder((1.0, 1.0, 1.0, 1.0))
# The overlaps from which a box is a positive, up to which a negative, and from which it is moved.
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
            boxes = torch.cat([objects, example["proposals"][: self.most]])
            overlaps = box_iou(boxes, objects)
            is_near, nearest, near_labels = nearest_object(overlaps, labels, _NEAR)
            moves = torch.zeros_like(boxes)
            moves[is_near] = _CODER.encode_single(objects[nearest], boxes[is_near])
            features = self.describe(self.warped(example["photo"], boxes))
            rows.append(
                (features, by_class(overlaps, labels, self.num_classes), near_labels, moves)
            )
        features, overlaps, labels, moves = map(torch.cat, zip(*rows, strict=True))
        self.fit_svms(features, overlaps >= _POSITIVE, overlaps < _NEGATIVE, seed)
        each = [labels == label for label in range(1, self.num_classes + 1)]
        self.regressors = torch.stack([_svm.ridge(features[own], moves[own], 1) for own in each])

    def detect(self, photo: Tensor, proposals: Tensor) -> Detections:
        features = self.describe(self.warped(photo, proposals))
        places, kinds, scores = self.best(features, proposals)
        boxes = proposals[places]
        if self.regress and len(boxes):
            moves = torch.stack(list(map(_svm.apply, self.regressors[kinds], features[places])))
            boxes = clip_boxes_to_image(_CODER.decode_single(moves, boxes), photo.shape[1:])
        return {"boxes": boxes, "labels": kinds + 1, "scores": scores}
