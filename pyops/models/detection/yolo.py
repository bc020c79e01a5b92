"""YOLO (Redmon et al., 2016): one S x S grid, with B boxes and C classes for each cell."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou

import pyops
from pyops.models.common.backbones import WIDTH, FeaturePyramid
from pyops.models.common.model import BACKBONE, IGNORED, Detections, Example, at_least
from pyops.models.common.resizing import Resize
from pyops.models.detection.one_stage import MAX_DETECTIONS, MIN_SCORE, OneStage

_COORDINATE_WEIGHT, _NO_OBJECT_WEIGHT = 5.0, 0.5


class YOLO(OneStage):
    """A cell predicts the largest object whose centre it holds, with its best-fitting box.

    `forward` gives [N, 5 B + C + 1, S, S]: each box's centre in its cell, the roots of its sides
    and its confidence, before a sigmoid; then the logits of the labels, of which 0 is never true.
    Confidences and classes are trained by cross-entropy, where the paper has squared errors.
    """

    def __init__(
        self,
        num_classes: int,
        size: int = 448,
        cells: int = 14,
        boxes: int = 2,
        backbone: str = BACKBONE,
        pretrained: bool = True,
    ) -> None:
        super().__init__()
        at_least(1, num_classes=num_classes, cells=cells, boxes=boxes)
        self.transform, self.cells, self.boxes = Resize(size, square=True), cells, boxes
        self.features = FeaturePyramid(backbone, pretrained, 16, finest_only=True)
        self.head = nn.Conv2d(WIDTH, 5 * boxes + num_classes + 1, 1)
        nn.init.constant_(self.head.get_parameter("bias")[4 : 5 * boxes : 5], -4)

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        return self.features.body.parameters()

    def forward(self, photos: Tensor) -> Tensor:
        return self.head(F.adaptive_avg_pool2d(self.features(photos)["0"].relu(), self.cells))

    def _parts(self, maps: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each cell: its boxes as encoded and as corners, their confidences, and logits."""
        cells = maps.flatten(1).T
        raw = cells[:, : 5 * self.boxes].unflatten(1, (-1, 5))
        encoded, index = raw[..., :4].sigmoid(), torch.arange(len(cells), device=maps.device)
        origins = torch.stack([index % self.cells, index // self.cells], dim=1)[:, None]
        fractions = torch.cat([(encoded[..., :2] + origins) / self.cells, encoded[..., 2:] ** 2], 2)
        corners = box_convert(fractions, "cxcywh", "xyxy") * self.transform.size
        return encoded, corners, raw[..., 4], cells[:, 5 * self.boxes :]

    def photo_loss(self, maps: Tensor, target: Example) -> Tensor:
        encoded, corners, confidence, logits = self._parts(maps)
        fractions = box_convert(target["boxes"], "xyxy", "cxcywh") / self.transform.size
        centres, sides = fractions.split(2, dim=1)
        origins = (centres * self.cells).floor().clamp(0, self.cells - 1)
        cell = (origins[:, 1] * self.cells + origins[:, 0]).long()
        rank = sides.prod(dim=1).argsort(stable=True).argsort()
        is_largest = ~((cell[:, None] == cell) & (rank[:, None] < rank)).any(dim=1)
        cell = cell[is_largest]

        ious = box_iou(corners[cell].detach(), target["boxes"][is_largest, None])[..., 0]
        best = ious.argmax(dim=1)
        box_targets = torch.cat([centres * self.cells - origins, sides.sqrt()], dim=1)[is_largest]
        iou_targets = torch.zeros_like(confidence)
        weight = torch.full_like(confidence, _NO_OBJECT_WEIGHT)
        iou_targets[cell, best], weight[cell, best] = ious.amax(dim=1), 1
        labels = cell.new_full((len(logits),), IGNORED)
        labels[cell] = target["labels"][is_largest]
        box_loss = F.smooth_l1_loss(encoded[cell, best], box_targets, reduction="sum", beta=0.1)
        return (
            _COORDINATE_WEIGHT * box_loss
            + F.binary_cross_entropy_with_logits(confidence, iou_targets, weight, reduction="sum")
            + pyops.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum")
        )

    def decode(self, maps: Tensor) -> Detections:
        _, corners, confidence, logits = self._parts(maps)
        scores = confidence.sigmoid()[..., None] * logits[:, None, 1:].softmax(dim=2)
        cell, box, classes = (scores > MIN_SCORE).nonzero(as_tuple=True)
        boxes, scores = corners[cell, box], scores[cell, box, classes]
        kept = pyops.batched_nms(boxes, scores, classes, 0.5, max_output=MAX_DETECTIONS)
        return {"boxes": boxes[kept], "labels": classes[kept] + 1, "scores": scores[kept]}
