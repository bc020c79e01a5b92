"""A deformable part model of one component (Felzenszwalb et al., 2010)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from pyops.models.classical import linear
from pyops.models.classical.hog_svm import CELL, CHANNELS, HogSvm, Level, blocks
from pyops.models.common.crops import cut_photo
from pyops.models.common.model import Example, at_least

# A part's side in blocks, and the minimum and initial quadratic deformation cost.
_PART_SIDE, _MIN_COST, _INITIAL_COST = 5, 0.005, 0.02


def _along_rows(scores: Tensor, linear: Tensor, square: Tensor) -> tuple[Tensor, Tensor]:
    # A shift that costs more than the range of the scores can never be the best.
    spread = scores.amax(dim=(1, 2)) - scores.amin(dim=(1, 2))
    bounds = (linear.abs() + (linear**2 + 4 * square * spread).sqrt()) / (2 * square)
    reach = int(bounds.max().clamp(max=scores.shape[2]))
    shifts = torch.arange(-reach, reach + 1)
    near = F.pad(scores, (reach, reach), value=-torch.inf).unfold(2, len(shifts), 1)
    costs = linear[:, None] * shifts + square[:, None] * shifts**2
    best, choice = (near - costs[:, None, None]).max(dim=3)
    return best, choice - reach


def distance_transform(scores: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
    """For each place, the best of all scores less the cost of moving there; one axis at a time.

    Args:
        scores: [P, H, W].
        costs: [P, 4]: the factors of dy, dx, dy^2 and dx^2. The last two must be above 0.

    Returns:
        [P, H, W], and the shifts (dy, dx), [P, H, W, 2].
    """
    across, dx = _along_rows(scores, costs[:, 1], costs[:, 3])
    best, dy = [result.mT for result in _along_rows(across.mT, costs[:, 0], costs[:, 2])]
    return best, torch.stack([dy, dx.gather(1, dy + torch.arange(dy.shape[1])[:, None])], dim=3)


class DPM(HogSvm):
    """`weights` has the root's, each part's, each part's four costs, and the bias."""

    window, enlargement, cost = (12, 6), 1.0, 0.005
    #: Each part's anchor position, in blocks at twice the root's resolution.
    anchors: Tensor

    def __init__(
        self, num_classes: int = 1, size: int = 640, rounds: int = 2, parts: int = 6
    ) -> None:
        super().__init__(num_classes, size, rounds)
        at_least(1, parts=parts)
        self.parts = parts
        self.register_buffer("anchors", torch.zeros(0, 2, dtype=torch.int64))

    def costs(self) -> Tensor:
        return self.weights[-1 - 4 * self.parts : -1].view(-1, 4)

    def scan(self, photo: Tensor, region: Tensor, cells: tuple[int, int]) -> tuple[Tensor, Any]:
        scores, root = super().scan(photo, region, cells)
        if len(self.anchors) == 0:  # The root is trained alone at first.
            return scores, root
        fine = blocks(cut_photo(photo, region[None], (2 * cells[0] * CELL, 2 * cells[1] * CELL))[0])
        filters = self.weights[self.root().numel() : -1 - 4 * self.parts]
        responses = F.conv2d(fine[None], filters.view(-1, CHANNELS, _PART_SIDE, _PART_SIDE))[0]
        best, shifts = distance_transform(responses, self.costs())
        for response, (y, x) in zip(best, self.anchors.tolist(), strict=True):
            scores = scores + response[y::2, x::2][: scores.shape[0], : scores.shape[1]]

        def features(row: int, column: int) -> Tensor:
            anchors = self.anchors + 2 * torch.tensor([row, column])
            displacements = shifts[range(self.parts), *anchors.T]
            corners = (anchors + displacements).tolist()
            parts = [fine[:, y : y + _PART_SIDE, x : x + _PART_SIDE] for y, x in corners]
            deformation = -torch.cat([displacements, displacements**2], dim=1).float()
            return torch.cat([root(row, column), *[x.flatten() for x in (*parts, deformation)]])

        return scores, features

    def _add_parts(self) -> None:
        """Starts each part from the highest-energy free patch of the upsampled root filter."""
        root = self.root()
        size = 2 * root.shape[1] + 1, 2 * root.shape[2] + 1
        fine = F.interpolate(root[None], size, mode="bicubic")[0]
        energy, anchors, filters = fine.relu().square().sum(dim=0), [], []
        for _ in range(self.parts):
            sums = F.avg_pool2d(energy[None], _PART_SIDE, 1)[0]
            y, x = divmod(int(sums.argmax()), sums.shape[1])
            energy[y : y + _PART_SIDE, x : x + _PART_SIDE] = 0
            anchors.append((y, x))
            filters.append(fine[:, y : y + _PART_SIDE, x : x + _PART_SIDE].flatten() / 2)
        costs = torch.tensor([0, 0, _INITIAL_COST, _INITIAL_COST]).repeat(self.parts)
        self.weights = torch.cat([root.flatten(), *filters, costs, self.weights[-1:]])
        self.anchors = torch.tensor(anchors)

    def _latent(self, boxes: Tensor, levels: Sequence[Level]) -> list[Tensor]:
        """For each object, the features of the best window that fits it, with its parts placed."""
        best: dict[int, tuple[float, Level, int]] = {}
        for level in levels:
            fitting = level.scores[:, None].where(box_iou(level.boxes, boxes) >= 0.6, -torch.inf)
            for index, (score, n) in enumerate(zip(*fitting.max(dim=0), strict=True)):
                if score > best.get(index, [-torch.inf])[0]:
                    best[index] = float(score), level, int(n)
        return [level.features(n) for _, level, n in best.values()]

    def fit(self, examples: Sequence[Example], seed: int) -> None:
        self.anchors = self.anchors[:0]
        super().fit(examples, seed)
        self._add_parts()
        cache: list[Tensor] = []
        for _ in range(self.rounds + 1):
            positives = []
            for example in examples:
                photo, boxes = example["photo"], self.upright(example["boxes"])
                levels = list(self.levels(photo))
                cache = self.trimmed(cache + self.negatives(example, levels))
                if len(boxes):
                    flipped = boxes[:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1])
                    flipped[:, ::2] += photo.shape[2]
                    positives += self._latent(boxes, levels)
                    positives += self._latent(flipped, list(self.levels(photo.flip(-1))))
            if positives and cache:
                self.weights = linear.svm(positives, cache, self.cost)
                self.costs()[:, 2:].clamp_(min=_MIN_COST)
