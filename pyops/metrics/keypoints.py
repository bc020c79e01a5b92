"""How near predicted keypoints are to those of the person that they were predicted for."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyops.metrics._base import BaseMetric

# How much annotators disagree on each part of the body, relative to the person's size.
_COCO_PAIRED_PARTS = {
    "eye": 0.025,
    "ear": 0.035,
    "shoulder": 0.079,
    "elbow": 0.072,
    "wrist": 0.062,
    "hip": 0.107,
    "knee": 0.087,
    "ankle": 0.089,
}
_COCO_SIGMA_BY_NAME = {"nose": 0.026} | {
    side + part: sigma for part, sigma in _COCO_PAIRED_PARTS.items() for side in ("left", "right")
}

#: The sigmas of COCO's 17 keypoints, in COCO's order.
COCO_SIGMAS = tuple(_COCO_SIGMA_BY_NAME.values())
#: For any other skeleton that gives no sigmas. It is about the mean of COCO's.
DEFAULT_SIGMA = 0.07


def _checked_sigmas(sigmas: Any, what: str) -> list[float]:
    try:
        values = [float(sigma) for sigma in sigmas]
    except (TypeError, ValueError):
        values = []
    if not values or not all(0 < sigma < math.inf for sigma in values):
        raise ValueError(f"{what} must be a list of positive numbers, got {sigmas!r}")
    return values


def _plain_name(name: object) -> str:
    """One spelling for "left_eye", "Left Eye", "leftEye" and "L_Eye"."""
    letters = re.sub("[^a-z]", "", str(name).lower())
    for side in ("left", "right"):
        if letters[:1] == side[0] and letters[1:] in _COCO_PAIRED_PARTS:
            return side + letters[1:]
    return letters


def keypoint_sigmas(category: Mapping[str, Any], num_keypoints: int | None = None) -> list[float]:
    """Returns the sigmas with which a COCO category's keypoints are scored.

    They are the category's own `"sigmas"` if it has them, and COCO's if its skeleton is COCO's. Any
    other skeleton gets 0.07 for each keypoint.

    Args:
        category: An entry of a COCO file's `"categories"`.
        num_keypoints: The number of keypoints, for a category that does not name them. 17 unnamed
            keypoints are taken to be COCO's.

    Returns:
        One sigma for each keypoint, in the category's order.

    Raises:
        ValueError: If the number of keypoints is unknown, or the category's `"sigmas"` are not one
            positive number for each keypoint.
    """
    names = [_plain_name(name) for name in category.get("keypoints") or ()]
    count = len(names) or num_keypoints
    if given := category.get("sigmas"):
        sigmas = _checked_sigmas(given, "sigmas")
        if count and len(sigmas) != count:
            raise ValueError(f"there are {len(sigmas)} sigmas for {count} keypoints")
        return sigmas
    if not count:
        raise ValueError("the category must list its keypoints, or num_keypoints must be given")
    if sorted(names) == sorted(_COCO_SIGMA_BY_NAME):
        return [_COCO_SIGMA_BY_NAME[name] for name in names]
    if count == len(COCO_SIGMAS) and names[:2] in ([], ["nose", "lefteye"]):
        return list(COCO_SIGMAS)
    return [DEFAULT_SIGMA] * count


def oks_area(area: float | None, box_width: float, box_height: float) -> float:
    """The area that scales a person's keypoint distances: the annotated one, or else the box's.

    Keypoints in a horizontal or vertical line have a box of area 0. It counts as a square.
    """
    if area is not None and area > 0:
        return area
    return box_width * box_height or max(box_width, box_height) ** 2


class KeypointAccuracy(BaseMetric):
    """Object keypoint similarity (OKS) and the percentage of correct keypoints (PCK).

    It is for top-down pose models, where each prediction belongs to a known person.

    Args:
        sigmas: The OKS tolerance of each keypoint. The default is COCO's 17.
            [`pyops.metrics.keypoint_sigmas`][] gives those of any COCO category.
        threshold: For PCK, a keypoint is correct within this fraction of its box's longer side.
        **kwargs: The options of `torchmetrics.Metric`.

    Raises:
        ValueError: If `sigmas` is not a list of positive numbers.
    """

    higher_is_better = True

    #: The sum of the people's OKS, and their number.
    people: Tensor
    #: [3, K]: for each keypoint the sum of its similarities, and how often it was correct and
    #: labelled.
    keypoints: Tensor

    def __init__(
        self, sigmas: Sequence[float] = COCO_SIGMAS, threshold: float = 0.1, **kwargs: Any
    ) -> None:
        sigmas = _checked_sigmas(sigmas, "KeypointAccuracy: sigmas")
        super().__init__((sigmas, threshold), **kwargs)
        self.threshold = threshold
        # Not a buffer, because mixed-precision wrappers cast those behind the module's back.
        self.sigmas = torch.tensor(sigmas, dtype=torch.float64, device="cpu")
        self.add_state("people", torch.zeros(2).double(), dist_reduce_fx="sum")
        self.add_state("keypoints", torch.zeros(3, len(sigmas)).double(), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor, boxes: Tensor, areas: Tensor) -> None:
        """Adds N people, with K keypoints each.

        Args:
            preds: Predicted keypoints, `[N, K, 2]`, as (x, y).
            target: True keypoints, `[N, K, 3]`, as COCO's (x, y, visibility). Only those with a
                visibility above 0 are labelled, and count.
            boxes: The people's boxes, `[N, 4]`, as (x1, y1, x2, y2).
            areas: The people's areas, `[N]`. Where one is 0, the box's area is used, as in keypoint
                AP.

        Raises:
            ValueError: If a tensor has another shape.
        """
        batch = preds, target, boxes, areas
        count, num_keypoints = len(preds), len(self.sigmas)
        expected = [[count, num_keypoints, 2], [count, num_keypoints, 3], [count, 4], [count]]
        if (shapes := [list(tensor.shape) for tensor in batch]) != expected:
            raise ValueError(f"KeypointAccuracy: the shapes must be {expected}, got {shapes}")
        preds, target, boxes, areas = (tensor.double() for tensor in batch)
        box_sides = boxes[:, 2:] - boxes[:, :2]
        areas = areas.new_tensor(list(map(oks_area, areas.tolist(), *box_sides.T.tolist())))

        labelled = target[..., 2] > 0
        distances = (preds - target[..., :2]).norm(dim=2)
        variances = (2 * self.sigmas.to(areas.device)) ** 2 * areas.clamp(min=1e-12)[:, None]
        similarity = (-distances.square() / (2 * variances)).exp().where(labelled, 0)
        longer_sides = box_sides.amax(dim=1, keepdim=True)
        correct = labelled & (distances <= self.threshold * longer_sides)

        num_labelled = labelled.sum(dim=1)
        oks = similarity.sum(dim=1) / num_labelled.clamp(min=1)
        self.people = self.people + torch.stack([oks.sum(), num_labelled.count_nonzero()])
        self.keypoints = self.keypoints + torch.stack([similarity, correct, labelled]).sum(dim=1)

    def compute(self) -> dict[str, Tensor]:
        """Scores all the people so far.

        Returns:
            A dict of tensors. A mean over nothing is NaN.

            - `"oks"`: the mean OKS of the people who have a labelled keypoint.
            - `"pck"`: the share of labelled keypoints that are correct, from 0 to 1.
            - `"oks_each"`, `"pck_each"`: the same for each keypoint, `[K]`.
        """
        oks_sum, num_people = self.people
        similarity, correct, labelled = self.keypoints
        return {
            "oks": oks_sum / num_people,
            "pck": correct.sum() / labelled.sum(),
            "oks_each": similarity / labelled,
            "pck_each": correct / labelled,
        }
