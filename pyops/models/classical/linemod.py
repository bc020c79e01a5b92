"""LINEMOD (Hinterstoisser et al., 2011), from OpenCV."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import pyops
from pyops.models.common.model import Detections, Example, Fitted, checked
from pyops.models.common.opencv import bgr, contrib
from pyops.ops._arguments import describe

# How far each of two levels spreads its orientations, and a template's features per level.
_SPREADS, _FEATURES = (4, 8), 63
# OpenCV finds nothing near a frame's edge, and needs whole spreads at each level.
_BORDER = 64
# In millimetres. OpenCV's own default ignores whatever is beyond 2 m.
_MAX_DEPTH = 65_000


def _padded(photo: Tensor, *maps: Tensor) -> Tensor:
    """Stacks a photo and its maps as channels, and adds a border."""
    if wrong := [plane for plane in maps if plane.shape != photo.shape[1:]]:
        raise ValueError(f"a depth map must have its photo's size, got {describe(wrong[0])}")
    right, bottom = [_BORDER + -side % _BORDER for side in photo.shape[:0:-1]]
    border = _BORDER, right, _BORDER, bottom
    values = torch.stack([plane.cpu().float() for plane in maps]).nan_to_num(0).clamp(0, _MAX_DEPTH)
    return torch.cat([F.pad(photo.cpu().float(), border, "replicate"), F.pad(values, border)])


def _sources(frame: Tensor) -> list[np.ndarray]:
    return [bgr(frame[:3]), frame[3].round().to(torch.uint16).contiguous().numpy()]


def _detector() -> Any:
    linemod = contrib("linemod")
    gradients = linemod.ColorGradient_create(10, _FEATURES, 55)
    normals = linemod.DepthNormal_create(_MAX_DEPTH, 50, _FEATURES, 2)
    return linemod.Detector([gradients, normals], _SPREADS)


def _add_template(detector: Any, patch: Tensor) -> tuple[int, int] | None:
    """Returns the template's corner in the patch, or None if it has too few features."""
    number, box = detector.addTemplate(_sources(patch), "", (patch[4] * 255).byte().numpy())
    return box[:2] if number >= 0 else None


class Linemod(Fitted):
    """Each labelled object is a template of quantised colour gradients and depth normals.

    Examples also have "masks", and "depth" in millimetres with 0 for none. An object is found at
    the size and in the pose of a template. Its score is the similarity, at least `least_score`.
    """

    #: For each template: its label, the object's box from its corner, and its patch's (H, W).
    labels: Tensor
    boxes: Tensor
    sizes: Tensor
    #: The patches, one after another: [colours, depth and mask, pixels].
    patches: Tensor

    def __init__(self, least_score: float = 0.7) -> None:
        super().__init__()
        if not 0.5 <= least_score <= 1:  # Noise scores about 0.5.
            raise ValueError(f"least_score must be from 0.5 to 1, got {least_score}")
        self.min_score = least_score
        for whole, real in ("labels", "boxes"), ("sizes", "patches"):
            self.register_buffer(whole, torch.zeros(0, dtype=torch.int64))
            self.register_buffer(real, torch.zeros(0))

    def fit(self, examples: Sequence[Example], seed: int) -> None:
        rows, patches = [], []
        for example in examples:
            objects = zip(example["labels"], example["boxes"], example["masks"], strict=True)
            for label, box, mask in objects:
                x1, y1, x2, y2 = (box.long() + torch.tensor([3, 3, 5, 5]) * _BORDER // 4).tolist()
                patch = _padded(example["photo"], example["depth"], mask)[:, y1:y2, x1:x2]
                if (corner := _add_template(_detector(), patch)) is None:
                    raise ValueError(
                        f"the object at {box.round().tolist()} has too few edges along its "
                        "outline, or too little depth, to be a template"
                    )
                origin = torch.tensor([x1, y1]) + torch.tensor(corner) - _BORDER
                rows.append((label, box - origin.repeat(2), torch.tensor(patch.shape[1:])))
                patches.append(patch.flatten(1))
        self.labels, self.boxes, self.sizes = map(torch.stack, zip(*rows, strict=True))
        self.patches = torch.cat(patches, dim=1)

    def _match(self, photo: Tensor, depth: Tensor) -> Detections:
        detector, frame, chosen = _detector(), _padded(photo, depth), []
        patches = self.patches.split(self.sizes.prod(dim=1).tolist(), dim=1)
        for number, (patch, size) in enumerate(zip(patches, self.sizes.tolist(), strict=True)):
            # OpenCV does not check that a template fits inside the frame.
            fits = all(a <= b + _BORDER // 2 for a, b in zip(size, depth.shape, strict=True))
            if fits and _add_template(detector, patch.unflatten(1, size)) is not None:
                chosen.append(number)
        # OpenCV's first level takes 0 for a similarity of 50%, and its second for 0%.
        matches = detector.match(_sources(frame), 200 * self.min_score - 100)[0]
        rows = [(chosen[m.template_id], m.x, m.y, m.similarity / 100) for m in matches]
        found = torch.tensor([row for row in rows if row[3] >= self.min_score]).view(-1, 4)
        templates, scores = found[:, 0].long(), found[:, 3]
        boxes = self.boxes[templates] + found[:, 1:3].repeat(1, 2) - _BORDER
        labels = self.labels[templates]
        kept = pyops.batched_nms(boxes, scores, labels, 0.3, max_output=100)
        return {"boxes": boxes[kept], "labels": labels[kept], "scores": scores[kept]}

    def predict(self, photos: Sequence[Tensor], depths: Sequence[Tensor] = ()) -> list[Detections]:
        self.require_fitted()
        if len(depths) != len(photos):
            raise ValueError(f"each of {len(photos)} photos needs a depth map, got {len(depths)}")
        return list(map(self._match, checked(photos), depths))
