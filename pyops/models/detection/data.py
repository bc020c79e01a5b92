"""Photos with their objects' boxes, masks or keypoints, and with proposals."""

import functools
import random
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from pyops._extras import require
from pyops.io import rle
from pyops.io.classes import Category, ClassTable, Id, first_few
from pyops.io.coco import field_of, read_proposals
from pyops.io.dataset import Annotation, Dataset, Image
from pyops.io.folders import Listing
from pyops.io.images import Photo, Size, read_photo
from pyops.io.labels import open_objects
from pyops.io.selection import Selection, classes_to_learn, select
from pyops.io.summary import Samples
from pyops.metrics.keypoints import keypoint_sigmas
from pyops.models.common.crops import View, jitter_colours
from pyops.models.common.dataset import SELECTIVE_SEARCH, DatasetOptions
from pyops.models.common.model import Example
from pyops.models.common.objects import boxes_of, corners
from pyops.models.common.progress import track
from pyops.models.pose import data as pose

_WHOLE_PHOTO = [0.0, 0.0, 1.0, 1.0]


class Scene(NamedTuple):
    """A photo and its annotations."""

    photo: Photo
    size: Size
    image: Image
    selection: Selection

    def label(self, annotation: Annotation) -> int:
        """The model's, counted from 1."""
        return self.selection.places[annotation.category_id] + 1

    def objects(self) -> tuple[Tensor, list[Id]]:
        """The boxes and category ids of all annotations but crowds."""
        objects = [annotation for annotation in self.image.annotations if not annotation.iscrowd]
        return boxes_of(objects), [annotation.category_id for annotation in objects]


def scenes_of(selection: Selection) -> Samples[Scene]:
    images = selection.dataset.images
    scenes = (
        Scene(image.require_photo(), image.size, image, selection) for image in images if image.size
    )
    return Samples(scenes, selection.summary)


def proposals_on(photo: Photo, proposer: str) -> Tensor:
    """[N, 4], best first, by Selective Search or from a file of records."""
    path = photo.path if proposer == SELECTIVE_SEARCH else Path(proposer)
    modified = path.stat().st_mtime_ns if path.exists() else 0  # Part of the caches' keys.
    if proposer == SELECTIVE_SEARCH:
        return _search(photo, modified)
    return _read_proposals(path, modified)[photo.path]


@functools.lru_cache(maxsize=20_000)
def _search(photo: Photo, modified: int) -> Tensor:
    require("classical", "cv2")
    from pyops.models.detection.proposers import SelectiveSearch

    return SelectiveSearch().predict([read_photo(photo)])[0]["boxes"]


@functools.lru_cache(maxsize=2)
def _read_proposals(path: Path, modified: int) -> Listing[Tensor]:
    return Listing(((name, corners(boxes)) for name, boxes in read_proposals(path).items()), path)


@dataclass(frozen=True)
class BoxData:
    crop: int
    #: The category id and name of each label, from label 1 on.
    categories: list[Id]
    names: list[str]
    #: Each label's median box, as fractions of the photo.
    usual_boxes: list[list[float]]
    augment: bool = False
    #: Where proposals come from, if the model takes any.
    proposals: str | None = None

    iou_types: ClassVar[tuple[str, ...]] = ("bbox",)

    @classmethod
    def from_model(cls, model: Any) -> Self:
        count = len(model.names)
        return cls(0, list(range(1, count + 1)), list(model.names), [_WHOLE_PHOTO] * count)

    @staticmethod
    def _open(dataset: DatasetOptions) -> Dataset:
        return open_objects(dataset)

    @staticmethod
    def _categories_to_learn(opened: Dataset, dataset: DatasetOptions) -> list[Category]:
        return classes_to_learn(opened, dataset.names())

    def _select(self, opened: Dataset, dataset: DatasetOptions) -> Selection:
        fields = [field_of(iou_type) for iou_type in self.iou_types]
        return select(opened, self.table, fields, names=dataset.names(), crowds=dataset.crowds)

    def _with_extra_fields(self, opened: Dataset, dataset: DatasetOptions) -> Self:
        return self

    @classmethod
    def survey(cls, dataset: DatasetOptions, crop: int) -> Self:
        opened = cls._open(dataset)
        categories = cls._categories_to_learn(opened, dataset)
        ids, names = (
            [category.id for category in categories],
            [category.label for category in categories],
        )
        data = cls(crop, ids, names, [], proposals=dataset.proposals)
        data = data._with_extra_fields(opened, dataset)
        scenes = scenes_of(data._select(opened, dataset))
        found = []
        for scene in track(scenes):
            view = View.whole(scene.size, crop)
            targets, _ = data._objects_in(scene, view)
            found.append((targets["boxes"] / torch.tensor(view.size[::-1] * 2), targets["labels"]))
            if dataset.proposals != SELECTIVE_SEARCH:
                data.extra_inputs(scene.photo)
        boxes, labels = map(torch.cat, zip(*found, strict=True))
        if len(boxes) == 0:
            raise ValueError(f"{dataset.labels} has no object to learn on these photos")
        by_label = [boxes[labels == label] for label in range(1, len(ids) + 1)]
        medians = [b.median(dim=0).values.tolist() if len(b) else _WHOLE_PHOTO for b in by_label]
        return replace(data, usual_boxes=medians)

    def describe(self) -> str:
        return f"the categories {first_few(self.names)}"

    def model_options(self) -> dict[str, Any]:
        return {"num_classes": len(self.categories), "size": self.crop}

    def output_names(self) -> list[str]:
        return self.names

    @property
    def table(self) -> ClassTable:
        return ClassTable.of(self.categories, self.names)

    def with_ids_of(self, categories: Collection[Category]) -> Self:
        return replace(self, categories=self.table.ids_in(categories))

    def samples(self, dataset: DatasetOptions) -> Samples[Scene]:
        return scenes_of(self._select(self._open(dataset), dataset))

    def extra_inputs(self, photo: Photo) -> list[Tensor]:
        """What the model's `predict` takes after the photo."""
        return [proposals_on(photo, self.proposals)] if self.proposals else []

    def _objects_in(self, scene: Scene, view: View) -> tuple[Example, list[Annotation]]:
        """The targets that every detector has, and the objects that they are of."""
        known = [
            annotation
            for annotation in scene.image.annotations
            if scene.label(annotation) <= len(self.names)
        ]
        boxes, is_visible = view.boxes(boxes_of(known))
        is_crowd = torch.tensor([annotation.iscrowd for annotation in known], dtype=torch.bool)
        is_kept = is_visible & ~is_crowd
        kept = [
            annotation for annotation, keep in zip(known, is_kept.tolist(), strict=True) if keep
        ]
        labels = torch.tensor([scene.label(annotation) for annotation in kept]).long()
        return {"boxes": boxes[is_kept], "labels": labels, "crowds": boxes[is_crowd]}, kept

    def _extra_targets(self, scene: Scene, objects: list[Annotation], view: View) -> Example:
        return {}

    def example(self, sample: Scene, rng: random.Random) -> Example:
        size = sample.size
        view = View.random(size, self.crop, rng) if self.augment else View.whole(size, self.crop)
        photo = view.photo(read_photo(sample.photo))
        example = {"photo": jitter_colours(photo, rng) if self.augment else photo}
        if self.proposals:
            boxes, is_visible = view.boxes(proposals_on(sample.photo, self.proposals))
            example["proposals"] = boxes[is_visible]
        targets, objects = self._objects_in(sample, view)
        return example | targets | self._extra_targets(sample, objects, view)


def select_all_boxes(opened: Dataset, dataset: DatasetOptions) -> Selection:
    table = ClassTable(list(opened.categories.values()))
    return select(opened, table, ["bbox"], names=dataset.names(), crowds=dataset.crowds)


class AllBoxesData(BoxData):
    """For the models that are scored on every box, whatever its category."""

    def _select(self, opened: Dataset, dataset: DatasetOptions) -> Selection:
        return select_all_boxes(opened, dataset)


class MaskData(BoxData):
    iou_types: ClassVar[tuple[str, ...]] = "bbox", "segm"

    def _extra_targets(self, scene: Scene, objects: list[Annotation], view: View) -> Example:
        masks = [
            view.map(rle.decode(annotation.segmentation, scene.size), False)
            for annotation in objects
        ]
        return {"masks": torch.stack(masks) if masks else torch.zeros(0, *view.size).bool()}


@dataclass(frozen=True)
class KeypointData(BoxData):
    #: The keypoints' names. The other fields are as in `PoseData`.
    keypoints: list[str] = field(default_factory=list)
    sigmas: list[float] = field(default_factory=list)
    skeleton: list[list[int]] = field(default_factory=list)
    mean_pose: list[list[float]] = field(default_factory=list)

    iou_types = "bbox", "keypoints"

    @classmethod
    def from_model(cls, model: Any) -> Self:
        names, data = list(model.keypoint_names), super().from_model(model)
        sigmas, centres = keypoint_sigmas({"keypoints": names}), [[0.5, 0.5]] * len(names)
        return replace(data, keypoints=names, sigmas=sigmas, mean_pose=centres)

    @staticmethod
    def _open(dataset: DatasetOptions) -> Dataset:
        return open_objects(dataset, keypoints=True)

    @staticmethod
    def _categories_to_learn(opened: Dataset, dataset: DatasetOptions) -> list[Category]:
        return [pose.category_with_keypoints(opened, dataset)]

    def _select(self, opened: Dataset, dataset: DatasetOptions) -> Selection:
        return pose.select_poses(opened, self.table, self.keypoints)

    def _with_extra_fields(self, opened: Dataset, dataset: DatasetOptions) -> Self:
        poses = pose.PoseData.of(select(opened, self.table, ["keypoints"]), self.crop)
        shared = {name: getattr(poses, name) for name in ("sigmas", "skeleton", "mean_pose")}
        return replace(self, keypoints=poses.names, **shared)

    def describe(self) -> str:
        return f"{super().describe()}; {len(self.keypoints)} keypoints"

    def model_options(self) -> dict[str, Any]:
        return super().model_options() | {"num_keypoints": len(self.keypoints)}

    def output_names(self) -> list[str]:
        return self.names + self.keypoints

    def _extra_targets(self, scene: Scene, objects: list[Annotation], view: View) -> Example:
        points = torch.tensor([annotation.keypoints for annotation in objects]).view(
            -1, len(self.keypoints), 3
        )
        points[..., :2] = view.points(points[..., :2])
        if view.is_mirrored:
            flipped = pose.flip_indices(self.keypoints)
            # If the names do not tell left from right, a mirrored photo teaches only boxes.
            points = points[:, flipped] if flipped else points * torch.tensor([1, 1, 0])
        return {"keypoints": points}
