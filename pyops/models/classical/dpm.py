"""A deformable part model of one component (Felzenszwalb et al., 2010)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from pyops.data.crops import cut_photo
from pyops.models.base import Example, at_least
from pyops.models.classical import _svm
from pyops.models.classical.hog_svm import CELL, CHANNELS, HogSvm, Level, blocks

# A part's side in blocks, and the least and the first cost of a squared move of one.
_SIDE, _LEAST_COST, _FIRST_COST = 5, 0.005, 0.02


def _along_rows(scores: Tensor, linear: Tensor, square: Tensor) -> tuple[Tensor, Tensor]:
    # No move can win whose cost is more than the highest score is above the lowest.
    spread = scores.amax(dim=(1, 2)) - scores.amin(dim=(1, 2))
    bounds = (linear.abs() + (linear**2 + 4 * square * spread).sqrt()) / (2 * square)
    reach = int(bounds.max().clamp(max=scores.shape[2]))
    moves = torch.arange(-reach, reach + 1)
    near = F.pad(scores, (reach, reach), value=-torch.inf).unfold(2, len(moves), 1)
    best, choice = (
        near - (linear[:, None] * moves + square[:, None] * moves**2)[:, None, None]
    ).max(3)
    return best, choice - reach


def distance_transform(scores: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
    """For each place, the best of all scores less the cost of moving there; one axis at a time.

    Args:
        scores: [P, H, W].
        costs: [P, 4]: the factors of dy, dx, dy^2 and dx^2. The last two must be above 0.

    Returns:
        [P, H, W], and the moves (dy, dx), [P, H, W, 2].
    """
    across, dx = _along_rows(scores, costs[:, 1], costs[:, 3])
    best, dy = [own.mT for own in _along_rows(across.mT, costs[:, 0], costs[:, 2])]
    return best, torch.stack([dy, dx.gather(1, dy + torch.arange(dy.shape[1])[:, None])], dim=3)


class DPM(HogSvm):
    """`weights` has the root's, each part's, each part's four costs, and the bias."""

    window, enlargement, cost = (12, 6), 1.0, 0.005
    #: Each part's place of rest, in blocks at twice the root's resolution.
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
        responses = F.conv2d(fine[None], filters.view(-1, CHANNELS, _SIDE, _SIDE))[0]
        best, moves = distance_transform(responses, self.costs())
        for own, (y, x) in zip(best, self.anchors.tolist(), strict=True):
            scores = scores + own[y::2, x::2][: scores.shape[0], : scores.shape[1]]

        def features(row: int, column: int) -> Tensor:
            rests = self.anchors + 2 * torch.tensor([row, column])
            moved = moves[range(self.parts), *rests.T]
            parts = [fine[:, y : y + _SIDE, x : x + _SIDE] for y, x in (rests + moved).tolist()]
            paid = -torch.cat([moved, moved**2], dim=1).float()
            return torch.cat([root(row, column), *[own.flatten() for own in (*parts, paid)]])

        return scores, features

    def _add_parts(self) -> None:
        """Each starts as the strongest piece of the enlarged root that no other has taken."""
        root = self.root()
        size = 2 * root.shape[1] + 1, 2 * root.shape[2] + 1
        fine = F.interpolate(root[None], size, mode="bicubic")[0]
        energy, anchors, filters = fine.relu().square().sum(dim=0), [], []
        for _ in range(self.parts):
            sums = F.avg_pool2d(energy[None], _SIDE, 1)[0]
            y, x = divmod(int(sums.argmax()), sums.shape[1])
            energy[y : y + _SIDE, x : x + _SIDE] = 0
            anchors.append((y, x))
            filters.append(fine[:, y : y + _SIDE, x : x + _SIDE].flatten() / 2)
        costs = torch.tensor([0, 0, _FIRST_COST, _FIRST_COST]).repeat(self.parts)
        self.weights = torch.cat([root.flatten(), *filters, costs, self.weights[-1:]])
        self.anchors = torch.tensor(anchors)

    def _latent(self, boxes: Tensor, levels: Sequence[Level]) -> list[Tensor]:
        """For each object, the features of the best window that fits it, with its parts placed."""
        best: dict[int, tuple[float, Level, int]] = {}
        for level in levels:
            fitting = level.scores[:, None].where(box_iou(level.boxes, boxes) >= 0.6, -torch.inf)
            for own, (score, n) in enumerate(zip(*fitting.max(dim=0), strict=True)):
                if score > best.get(own, [-torch.inf])[0]:
                    best[own] = float(score), level, int(n)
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
                    twins = boxes[:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1])
                    twins[:, ::2] += photo.shape[2]
                    positives += self._latent(boxes, levels)
                    positives += self._latent(twins, list(self.levels(photo.flip(-1))))
            if positives and cache:
                self.weights = _svm.svm(positives, cache, self.cost)
                self.costs()[:, 2:].clamp_(min=_LEAST_COST)
