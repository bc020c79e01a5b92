"""People, or anything else with keypoints."""

import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pyops.data.coco import CocoFile, Record, box_of, reading
from pyops.data.images import read_photo
from pyops.metrics.keypoints import keypoint_sigmas
from pyops.models.common import crops
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.model import Example

# A person's crop is this many times their box.
_MARGIN = 1.25


class Person(NamedTuple):
    photo: Path
    box: Tensor
    area: float
    #: [K, 3]: x, y, and a flag that is above 0 if the keypoint is labelled.
    keypoints: Tensor


def keypoints_of(annotation: Record, count: int) -> Tensor:
    """[count, 3]. If the annotation has none, they are all unlabelled."""
    points = torch.tensor(annotation.get("keypoints") or [0] * 3 * count).float().flatten()
    if len(points) != 3 * count or not points.isfinite().all():
        raise ValueError(f"its keypoints must be {3 * count} finite numbers")
    return points.view(count, 3)


def category_with_keypoints(file: CocoFile, expected: list[str] | None = None) -> Record:
    found = [category for category in file.categories.values() if category.get("keypoints")]
    if len(found) != 1:
        raise ValueError(f"{file.path} must have one category with keypoints, got {len(found)}")
    if expected and (names := list(map(str, found[0]["keypoints"]))) != expected:
        raise ValueError(f"{file.path} has the keypoints {names}, and the model {expected}")
    return found[0]


def _read_people(dataset: DatasetOptions, names: list[str] | None) -> tuple[list[Person], Record]:
    """The people with a labelled keypoint, and their category."""
    file, photos = dataset.source.coco()
    category, people = category_with_keypoints(file, names), []
    for photo, entry in photos:
        for annotation in entry.annotations:
            if annotation.get("iscrowd") or not annotation.get("keypoints"):
                continue
            with reading(file.path, f"an annotation of {entry.name}"):
                points = keypoints_of(annotation, len(category["keypoints"]))
                box = box_of(annotation)
                area = float(annotation.get("area") or (box[2:] - box[:2]).prod())
            if (points[:, 2] > 0).any() and area > 0:
                people.append(Person(photo, box, area, points))
    if not people:
        raise ValueError(f"{file.path} has no labelled keypoint on these photos")
    return people, category


def crop_regions(boxes: Tensor) -> Tensor:
    centres = (boxes[..., 2:] + boxes[..., :2]) / 2
    sides = (boxes[..., 2:] - boxes[..., :2]).clamp(min=1)
    return torch.cat([centres - sides * _MARGIN / 2, centres + sides * _MARGIN / 2], dim=-1)


def _to_fractions(xy: Tensor, region: Tensor) -> Tensor:
    return (xy - region[:2]) / (region[2:] - region[:2])


def to_pixels(fractions: Tensor, boxes: Tensor) -> Tensor:
    """Keypoints on the photo, from fractions of the crop round each box."""
    regions = crop_regions(boxes)
    return torch.lerp(regions[:, None, :2], regions[:, None, 2:], fractions)


def flip_indices(names: list[str]) -> list[int] | None:
    """Each keypoint's index in a mirror image, or None if the names have no left and right."""
    names = [name.lower() for name in names]
    opposite = {"left": "right", "right": "left"}
    flipped = [re.sub("left|right", lambda side: opposite[side[0]], name) for name in names]
    if flipped == names or set(flipped) != set(names):
        return None
    return [names.index(name) for name in flipped]


@dataclass(frozen=True)
class PoseData:
    crop: int
    category: int
    names: list[str]
    sigmas: list[float]
    #: Pairs of keypoints, counted from 0.
    skeleton: list[list[int]]
    #: As fractions of a crop.
    mean_pose: list[list[float]]

    @classmethod
    def survey(cls, dataset: DatasetOptions, crop: int) -> Self:
        people, category = _read_people(dataset, None)
        with reading(dataset.labels, "the category"):
            names = list(map(str, category["keypoints"]))
            sigmas = keypoint_sigmas(category)
            bones = [[int(a), int(b)] for a, b in category.get("skeleton", [])]
        first = 0 if any(0 in bone for bone in bones) else 1  # COCO counts from 1, and some from 0.
        skeleton = [[a - first, b - first] for a, b in bones if max(a, b) - first < len(names)]
        poses = torch.stack(
            [_to_fractions(p.keypoints[:, :2], crop_regions(p.box)) for p in people]
        )
        labelled = torch.stack([person.keypoints[:, 2:] > 0 for person in people])
        mean = poses.where(labelled, torch.nan).nanmean(dim=0).nan_to_num(0.5)
        return cls(crop, int(category["id"]), names, sigmas, skeleton, mean.tolist())

    def describe(self) -> str:
        mirroring = "with" if flip_indices(self.names) else "without"
        return f"{len(self.names)} keypoints, {mirroring} mirroring"

    def model_options(self) -> dict[str, Any]:
        return {"num_keypoints": len(self.names)}

    def output_names(self) -> list[str]:
        return self.names

    def samples(self, dataset: DatasetOptions) -> list[Person]:
        return _read_people(dataset, self.names)[0]

    def example(self, sample: Person, rng: random.Random) -> Example:
        region = crop_regions(sample.box)
        jitter = torch.tensor([rng.uniform(-0.1, 0.1) for _ in range(4)])
        region = region + jitter * (region[2:] - region[:2]).repeat(2)
        photo = crops.cut_photo(read_photo(sample.photo), region[None], self.crop)[0]
        photo = crops.jitter_colours(photo, rng)
        xy, visible = _to_fractions(sample.keypoints[:, :2], region), sample.keypoints[:, 2]
        if (flipped := flip_indices(self.names)) and rng.random() < 0.5:
            photo, xy, visible = photo.flip(-1), xy[flipped], visible[flipped]
            xy[:, 0] = 1 - xy[:, 0]
        return {"photo": photo, "keypoints": xy, "visible": visible}
