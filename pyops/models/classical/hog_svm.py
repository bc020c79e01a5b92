"""Histograms of oriented gradients and a linear SVM (Dalal and Triggs, 2005)."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection.transform import resize_boxes
from torchvision.ops import box_convert, box_iou, clip_boxes_to_image

import pyops
from pyops.models.classical import linear
from pyops.models.common.crops import cut_photo
from pyops.models.common.model import Detections, Detector, Example, Fitted, at_least, checked
from pyops.models.common.opencv import bgr, contrib, reduced

CELL, BINS, CHANNELS = 8, 9, 36
# The object's share of a window's height, the cells round the photo, and the levels to an octave.
_FILL, _BORDER, _LEVELS_PER_OCTAVE = 0.75, 3, 5
_NEGATIVES_PER_PHOTO = 30


def blocks(image: Tensor) -> Tensor:
    """[36, H / 8 - 1, W / 8 - 1]: the normalised histograms of each block of 2 x 2 cells."""
    height, width = image.shape[1:]
    cell, block = (CELL, CELL), (2 * CELL, 2 * CELL)
    hog = contrib("HOGDescriptor")((width, height), block, cell, cell, BINS, _gammaCorrection=True)
    columns = torch.from_numpy(hog.compute(bgr(image)))
    return columns.view(width // CELL - 1, height // CELL - 1, CHANNELS).permute(2, 1, 0)


class Level(NamedTuple):
    """The windows of one size on a photo."""

    #: The object's box in each, [rows * columns, 4], and its score.
    boxes: Tensor
    scores: Tensor
    #: Gives the features of the window with a given number.
    features: Any


class HogSvm(Fitted, Detector):
    """Of one class. Photos are scaled down to `size`. Scores are the sigmoid of the SVM's."""

    #: A window's cells, the scale of the pyramid's first level, and the SVM's C.
    window, enlargement, cost = (16, 8), 2**0.4, 0.01
    weights: Tensor
    #: The objects' median ratio of width to height.
    aspect: Tensor

    def __init__(self, num_classes: int = 1, size: int = 640, rounds: int = 2) -> None:
        super().__init__()
        if num_classes != 1:
            raise ValueError(
                f"it finds one class, and there are {num_classes}. Choose with --class-names"
            )
        at_least(0, rounds=rounds)
        at_least(64, size=size)
        self.size, self.rounds = size, rounds
        self.register_buffer("weights", torch.zeros(0))
        self.register_buffer("aspect", torch.ones(()))

    def root(self) -> Tensor:
        shape = CHANNELS, self.window[0] - 1, self.window[1] - 1
        return self.weights[: torch.Size(shape).numel()].view(shape)

    def scan(self, photo: Tensor, region: Tensor, cells: tuple[int, int]) -> tuple[Tensor, Any]:
        """Each window's score, and a function from its row and column to its features."""
        hog = blocks(cut_photo(photo, region[None], (cells[0] * CELL, cells[1] * CELL))[0])
        root = self.root()
        scores = F.conv2d(hog[None], root[None])[0, 0] + self.weights[-1]
        return scores, lambda y, x: hog[:, y : y + root.shape[1], x : x + root.shape[2]].flatten()

    def levels(self, photo: Tensor) -> Iterator[Level]:
        step = CELL / self.enlargement  # A cell, in the photo's pixels.
        while True:
            height, width = [round(side / step) + 2 * _BORDER for side in photo.shape[1:]]
            if height < self.window[0] or width < self.window[1]:
                return
            region = (torch.tensor([0, 0, width, height]) - _BORDER) * step
            yield self._level(*self.scan(photo, region, (height, width)), step)
            step *= 2 ** (1 / _LEVELS_PER_OCTAVE)

    def _level(self, scores: Tensor, features: Any, step: float) -> Level:
        positions = torch.cartesian_prod(*map(torch.arange, scores.shape))
        centres = (positions + torch.tensor(self.window) / 2 - _BORDER).flip(1) * step
        sides = torch.tensor([float(self.aspect), 1]) * _FILL * self.window[0] * step
        boxes = box_convert(torch.cat([centres, sides.expand_as(centres)], 1), "cxcywh", "xyxy")
        return Level(boxes, scores.flatten(), lambda n: features(*positions[n].tolist()))

    def upright(self, boxes: Tensor) -> Tensor:
        """The boxes that are large and narrow enough to train on."""
        width, height = (boxes[:, 2:] - boxes[:, :2]).T
        return boxes[(height >= _FILL * self.window[0] * CELL / 2) & (width <= height)]

    def _warped(self, photo: Tensor, boxes: Tensor) -> list[Tensor]:
        """The features of the window round each box, and of its mirror image."""
        x, y, _, height = box_convert(boxes, "xyxy", "cxcywh").T
        sides = height / _FILL * self.window[1] / self.window[0], height / _FILL
        windows = box_convert(torch.stack([x, y, *sides], dim=1), "cxcywh", "xyxy")
        cuts = cut_photo(photo, windows, (self.window[0] * CELL, self.window[1] * CELL))
        return [blocks(cut).flatten() for cut in torch.cat([cuts, cuts.flip(-1)])]

    def negatives(
        self, example: Example, levels: Sequence[Level], rng: torch.Generator | None = None
    ) -> list[Tensor]:
        """The features of a photo's hardest windows that are on no object, or of random ones."""
        objects, found = torch.cat([example["boxes"], example.get("crowds", torch.zeros(0, 4))]), []
        for level in levels:
            scores = torch.rand(len(level.scores), generator=rng) if rng else level.scores
            hard = (scores > linear.MARGIN).nonzero()[:, 0]
            hard = hard[(box_iou(level.boxes[hard], objects) < 0.2).all(dim=1)]
            kept = pyops.nms(level.boxes[hard], scores[hard], 0.5, max_output=_NEGATIVES_PER_PHOTO)
            found += [(float(scores[n]), level, n) for n in hard[kept].tolist()]
        found.sort(key=lambda window: -window[0])
        return [level.features(n) for _, level, n in found[:_NEGATIVES_PER_PHOTO]]

    def trimmed(self, cache: list[Tensor]) -> list[Tensor]:
        """Keeps the hardest negatives, so that memory does not grow with the dataset."""
        if len(cache) <= 2 * linear.CACHE:
            return cache
        ranked = sorted(cache, key=lambda features: -float(linear.apply(self.weights, features)))
        return ranked[: linear.CACHE]

    def fit(self, examples: Sequence[Example], seed: int) -> None:
        rng = torch.Generator().manual_seed(seed)
        positives, aspects = [], []
        for example in examples:
            boxes = self.upright(example["boxes"])
            positives += self._warped(example["photo"], boxes)
            aspects += ((boxes[:, 2] - boxes[:, 0]) / (boxes[:, 3] - boxes[:, 1])).tolist()
        if not positives:
            min_height = _FILL * self.window[0] * CELL / 2
            raise ValueError(f"no object is at least {min_height:g} pixels high and upright")
        self.aspect.fill_(torch.tensor(aspects).median())
        self.weights, cache = torch.zeros(len(positives[0]) + 1), list[Tensor]()
        for number in range(self.rounds + 1):
            for example in examples:
                levels = list(self.levels(example["photo"]))
                negatives = self.negatives(example, levels, rng if number == 0 else None)
                cache = self.trimmed(cache + negatives)
            self.weights = linear.svm(positives, cache, self.cost)

    def _detect(self, photo: Tensor) -> Detections:
        small = reduced(photo, self.size)
        parts = [(torch.zeros(0, 4), torch.zeros(0))]  # A tiny photo has no level.
        parts += [(level.boxes, level.scores) for level in self.levels(small)]
        boxes, scores = map(torch.cat, zip(*parts, strict=True))
        boxes, scores = boxes[scores > linear.MARGIN], scores[scores > linear.MARGIN]
        kept = pyops.nms(boxes, scores, 0.3, max_output=100)
        boxes = resize_boxes(boxes[kept], small.shape[1:], photo.shape[1:])
        return {
            "boxes": clip_boxes_to_image(boxes, photo.shape[1:]),
            "labels": torch.ones_like(kept),
            "scores": scores[kept].sigmoid(),
        }

    def predict(self, photos: Sequence[Tensor]) -> list[Detections]:
        self.require_fitted()
        return list(map(self._detect, checked(photos)))
