"""People, or anything else with keypoints."""

import random
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pyops.io.classes import Category, ClassTable, Id, first_few
from pyops.io.dataset import Dataset
from pyops.io.images import Photo, read_photo
from pyops.io.keypoints import with_keypoint_order
from pyops.io.labels import open_objects
from pyops.io.selection import Selection, named_categories, select
from pyops.io.summary import Samples
from pyops.metrics.keypoints import keypoint_sigmas
from pyops.models.common import crops
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.model import Example
from pyops.models.common.objects import boxes_of

# A person's crop is this many times their box.
_MARGIN = 1.25


class Person(NamedTuple):
    photo: Photo
    box: Tensor
    area: float
    #: [K, 3]: x, y, and a flag that is above 0 if the keypoint is labelled.
    keypoints: Tensor
    #: Those of the person's category.
    sigmas: list[float]


def category_with_keypoints(opened: Dataset, dataset: DatasetOptions, name: str = "") -> Category:
    """The only one, or among several the one called `name`."""
    found = [
        category for category in named_categories(opened, dataset.names()) if category.keypoints
    ]
    if len(found) > 1 and name:
        places = ClassTable.of([""], [name]).match(found)
        found = [category for category in found if category.id in places] or found
    if len(found) != 1:
        names = first_few(category.label for category in found)
        hint = f": {names}. Choose with --class-names" if found else ""
        raise ValueError(
            f"{opened.path} must have one category with keypoints, got {len(found)}{hint}"
        )
    return found[0]


def select_poses(opened: Dataset, table: ClassTable, names: Sequence[str]) -> Selection:
    """The objects of the table's class, with their keypoints in the order of `names`."""
    selection = select(opened, table, ["keypoints"])
    return replace(selection, dataset=with_keypoint_order(selection.dataset, names))


def people_in(selection: Selection) -> Samples[Person]:
    """Those with a labelled keypoint."""
    (category,), people = selection.dataset.categories.values(), []
    sigmas = keypoint_sigmas(category.to_coco(), len(category.keypoints))
    for image in selection.dataset.images:
        for annotation in image.annotations:
            if not annotation.iscrowd and annotation.count_keypoints():
                box, keypoints = (
                    boxes_of([annotation])[0],
                    torch.tensor(annotation.keypoints).view(-1, 3),
                )
                people.append(
                    Person(image.require_photo(), box, annotation.area, keypoints, sigmas)
                )
    if not people:
        raise ValueError(f"{selection.dataset.path} has no labelled keypoint on these photos")
    return Samples(people, selection.summary)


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
    category: Id
    names: list[str]
    sigmas: list[float]
    #: Pairs of keypoints, counted from 0.
    skeleton: list[list[int]]
    #: As fractions of a crop.
    mean_pose: list[list[float]]
    #: Earlier runs have none.
    category_name: str = ""

    @classmethod
    def survey(cls, dataset: DatasetOptions, crop: int) -> Self:
        opened = open_objects(dataset, keypoints=True)
        category = category_with_keypoints(opened, dataset)
        return cls.of(select(opened, ClassTable([category]), ["keypoints"]), crop)

    @classmethod
    def of(cls, selection: Selection, crop: int) -> Self:
        (category,), people = selection.dataset.categories.values(), people_in(selection)
        names, skeleton = list(category.keypoints), list(map(list, category.skeleton))
        sigmas = people[0].sigmas
        poses = torch.stack(
            [_to_fractions(p.keypoints[:, :2], crop_regions(p.box)) for p in people]
        )
        labelled = torch.stack([person.keypoints[:, 2:] > 0 for person in people])
        mean = poses.where(labelled, torch.nan).nanmean(dim=0).nan_to_num(0.5)
        return cls(crop, category.id, names, sigmas, skeleton, mean.tolist(), category.label)

    def describe(self) -> str:
        mirroring = "with" if flip_indices(self.names) else "without"
        return f"{len(self.names)} keypoints, {mirroring} mirroring"

    def model_options(self) -> dict[str, Any]:
        return {"num_keypoints": len(self.names)}

    def output_names(self) -> list[str]:
        return self.names

    def samples(self, dataset: DatasetOptions) -> Samples[Person]:
        opened = open_objects(dataset, keypoints=True)
        category = category_with_keypoints(opened, dataset, self.category_name)
        return people_in(select_poses(opened, ClassTable([category]), self.names))

    def with_ids_of(self, categories: Collection[Category]) -> Self:
        table = ClassTable.of([self.category], [self.category_name or str(self.category)])
        if len(categories) == 1 and not table.has_names:
            return replace(self, category=next(iter(categories)).id)
        if categories and not table.match(categories):
            listed = first_few(category.label for category in categories)
            raise ValueError(
                f"the model is for {table.classes[0].label!r}, and the file has {listed}"
            )
        return replace(self, category=table.ids_in(categories)[0])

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
