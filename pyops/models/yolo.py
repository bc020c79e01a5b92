"""YOLO (Redmon et al., 2016): one S x S grid, with B boxes and C classes for each cell."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou

import pyops
from pyops.models._one_stage import LEAST, MOST, OneStage
from pyops.models._parts import WIDTH, FeaturePyramid
from pyops.models._resizing import Resize
from pyops.models.base import BACKBONE, IGNORED, Detections, Example, at_least

_COORDINATES, _NO_OBJECT = 5.0, 0.5


class YOLO(OneStage):
    """A cell answers for the largest object whose centre it holds, by the box that fits best.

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
        """By cell: each box's four numbers, its corners and its confidence, and the logits."""
        cells = maps.flatten(1).T
        raw = cells[:, : 5 * self.boxes].unflatten(1, (-1, 5))
        numbers, places = raw[..., :4].sigmoid(), torch.arange(len(cells), device=maps.device)
        origins = torch.stack([places % self.cells, places // self.cells], dim=1)[:, None]
        shares = torch.cat([(numbers[..., :2] + origins) / self.cells, numbers[..., 2:] ** 2], 2)
        corners = box_convert(shares, "cxcywh", "xyxy") * self.transform.size
        return numbers, corners, raw[..., 4], cells[:, 5 * self.boxes :]

    def photo_loss(self, maps: Tensor, target: Example) -> Tensor:
        numbers, corners, confidence, logits = self._parts(maps)
        shares = box_convert(target["boxes"], "xyxy", "cxcywh") / self.transform.size
        centres, sides = shares.split(2, dim=1)
        origins = (centres * self.cells).floor().clamp(0, self.cells - 1)
        places = (origins[:, 1] * self.cells + origins[:, 0]).long()
        rank = sides.prod(dim=1).argsort(stable=True).argsort()
        own = ~((places[:, None] == places) & (rank[:, None] < rank)).any(dim=1)
        places = places[own]

        overlaps = box_iou(corners[places].detach(), target["boxes"][own, None])[..., 0]
        best = overlaps.argmax(dim=1)
        wanted = torch.cat([centres * self.cells - origins, sides.sqrt()], dim=1)[own]
        aim, weight = torch.zeros_like(confidence), torch.full_like(confidence, _NO_OBJECT)
        aim[places, best], weight[places, best] = overlaps.amax(dim=1), 1
        labels = places.new_full((len(logits),), IGNORED)
        labels[places] = target["labels"][own]
        misplaced = F.smooth_l1_loss(numbers[places, best], wanted, reduction="sum", beta=0.1)
        return (
            _COORDINATES * misplaced
            + F.binary_cross_entropy_with_logits(confidence, aim, weight, reduction="sum")
            + pyops.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum")
        )

    def decode(self, maps: Tensor) -> Detections:
        _, corners, confidence, logits = self._parts(maps)
        scores = confidence.sigmoid()[..., None] * logits[:, None, 1:].softmax(dim=2)
        cell, box, kind = (scores > LEAST).nonzero(as_tuple=True)
        boxes, scores = corners[cell, box], scores[cell, box, kind]
        kept = pyops.batched_nms(boxes, scores, kind, 0.5, max_output=MOST)
        return {"boxes": boxes[kept], "labels": kind[kept] + 1, "scores": scores[kept]}
