"""What R-CNN and SDS share: a fixed network's features of warped boxes, and an SVM per class."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import pyops
from pyops.models.classical import linear
from pyops.models.common.backbones import Pyramid
from pyops.models.common.crops import cut_photo
from pyops.models.common.model import (
    STRIDE,
    Detections,
    Detector,
    Fitted,
    at_least,
    checked,
    checked_boxes,
)

# The context round a box as a share of its side, and the boxes that the network sees at once.
_CONTEXT, _BATCH = 0.08, 50
_COST, _ROUNDS = 1.0, 3


def with_context(boxes: Tensor) -> Tensor:
    margins = (boxes[:, 2:] - boxes[:, :2]) * _CONTEXT
    return boxes + torch.cat([-margins, margins], dim=1)


class RegionClassifier(Fitted, Detector):
    """The `most` best proposals of a photo are each warped to a square of `side` pixels.

    Examples also have "proposals", and `predict` takes those of each photo. Scores are the sigmoid
    of the SVM's.
    """

    #: [features + 1, classes].
    svms: Tensor
    backbone: Pyramid

    def __init__(
        self, num_classes: int, most: int, side: int, backbone: str, pretrained: bool
    ) -> None:
        super().__init__()
        at_least(1, num_classes=num_classes, most=most)
        if side < STRIDE or side % STRIDE:
            raise ValueError(f"side must be a multiple of {STRIDE}, got {side}")
        self.num_classes, self.max_proposals, self.side = num_classes, most, side
        self.backbone = Pyramid(backbone, pretrained, STRIDE).to(memory_format=torch.channels_last)
        self.register_buffer("svms", torch.zeros(0))

    def warped(self, photo: Tensor, boxes: Tensor) -> Tensor:
        return cut_photo(photo, with_context(boxes), self.side)

    def describe(self, crops: Tensor) -> Tensor:
        """Unit feature vectors, pooled to 2 x 2 because regression needs the spatial layout."""
        maps = [self.backbone.eval()(batch)[0] for batch in crops.split(_BATCH)]
        return F.normalize(F.adaptive_avg_pool2d(torch.cat(maps), 2).flatten(1)).half()

    def fit_svms(
        self, features: Tensor, is_positive: Tensor, is_negative: Tensor, seed: int
    ) -> None:
        """The flags are [N, classes]. A class with no example is never found."""
        self.svms = torch.zeros(features.shape[1] + 1, self.num_classes)
        rng = torch.Generator().manual_seed(seed)
        self.svms[-1] = 2 * linear.MARGIN
        for index in is_positive.any(dim=0).nonzero()[:, 0].tolist():
            positives, pool = list(features[is_positive[:, index]]), is_negative[:, index]
            scores, is_cached = torch.rand(len(features), generator=rng), torch.zeros_like(pool)
            for _ in range(_ROUNDS):  # The first negatives are random, and the later ones hard.
                ranked = scores.where(pool, -torch.inf).argsort(descending=True, stable=True)
                is_cached[ranked[: linear.CACHE // _ROUNDS]] = True
                weights = linear.svm(positives, list(features[is_cached & pool]), _COST)
                scores = torch.cat([linear.apply(weights, batch) for batch in features.split(4096)])
            self.svms[:, index] = weights

    def best(self, features: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The indices, the classes from 0, and the scores of the boxes that NMS keeps."""
        scores = linear.apply(self.svms, features)
        indices, classes = (scores > linear.MARGIN).nonzero(as_tuple=True)
        scores = scores[indices, classes]
        kept = pyops.batched_nms(boxes[indices], scores, classes, 0.3, max_output=100)
        return indices[kept], classes[kept], scores[kept].sigmoid()

    def detect(self, photo: Tensor, proposals: Tensor) -> Detections:
        raise NotImplementedError

    @torch.no_grad()
    def predict(
        self, photos: Sequence[Tensor], proposals: Sequence[Tensor] = ()
    ) -> list[Detections]:
        self.require_fitted()
        pairs = zip(checked(photos), checked_boxes(proposals, len(photos)), strict=True)
        return [self.detect(x.cpu(), boxes[: self.max_proposals].cpu()) for x, boxes in pairs]


def by_class(ious: Tensor, labels: Tensor, count: int) -> Tensor:
    """From [N, objects]: each row's best IoU with an object of each class, [N, count]."""
    index = (labels - 1).expand_as(ious)
    return ious.new_zeros(len(ious), count).scatter_reduce(1, index, ious, "amax")


def nearest_object(ious: Tensor, labels: Tensor, min_iou: float) -> tuple[Tensor, Tensor, Tensor]:
    """The rows that overlap an object by `min_iou`, that object, and each row's label or else 0."""
    best, objects = F.pad(ious, (0, 1)).max(dim=1)
    is_near = best >= min_iou
    return is_near, objects[is_near], F.pad(labels, (0, 1))[objects] * is_near
