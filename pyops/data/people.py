"""People, or anything else with keypoints, from a COCO file."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from pyops.data.coco import CocoFile, Record, box_of, reading
from pyops.data.source import Source


@dataclass(frozen=True)
class Person:
    photo: Path
    box: Tensor
    area: float
    #: [K, 3]: x, y, and a flag that is above 0 if it is labelled.
    keypoints: Tensor


def keypoints_of(annotation: Record, count: int) -> Tensor:
    """[count, 3]. If the annotation has none, they are all unlabelled."""
    points = torch.tensor(annotation.get("keypoints") or [0] * 3 * count).float().flatten()
    if len(points) != 3 * count or not points.isfinite().all():
        raise ValueError(f"its keypoints must be {3 * count} finite numbers")
    return points.view(count, 3)


def category_with_keypoints(file: CocoFile) -> Record:
    categories = [category for category in file.categories.values() if category.get("keypoints")]
    if len(categories) != 1:
        raise ValueError(
            f"{file.path} must have one category with keypoints, got {len(categories)}"
        )
    return categories[0]


def require_keypoints(category: Record, wanted: list[str], labels: Path | str) -> None:
    if (names := list(map(str, category.get("keypoints", ())))) != wanted:
        raise ValueError(f"{labels} has the keypoints {names}, and the model {wanted}")


def read_people(source: Source) -> tuple[list[Person], Record]:
    """Those with a labelled keypoint, and the one category that has keypoints."""
    file, photos = source.coco()
    category = category_with_keypoints(file)
    people, count = [], len(category["keypoints"])
    for photo, entry in photos:
        for annotation in entry.annotations:
            if annotation.get("iscrowd") or not annotation.get("keypoints"):
                continue
            with reading(file.path, f"an annotation of {entry.name}"):
                points, box = keypoints_of(annotation, count), box_of(annotation)
                area = float(annotation.get("area") or (box[2:] - box[:2]).prod())
            if (points[:, 2] > 0).any() and area > 0:
                people.append(Person(photo, box, area, points))
    if not people:
        raise ValueError(f"{file.path} has no labelled keypoint on these photos")
    return people, category
