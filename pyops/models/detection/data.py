"""Photos with their objects' boxes, masks or keypoints, and with proposals."""

import collections
import functools
import os
import random
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from pyops._extras import require
from pyops.data.coco import CocoFile, Entry, Record, boxes_of, mask_of, name_of, read_json, reading
from pyops.data.folders import listed_under
from pyops.data.images import read_photo
from pyops.metrics.keypoints import keypoint_sigmas
from pyops.models.common.crops import View, jitter_colours
from pyops.models.common.dataset import SELECTIVE_SEARCH, DatasetOptions
from pyops.models.common.model import Example
from pyops.models.common.progress import track
from pyops.models.common.task import first_few
from pyops.models.pose import data as pose

_WHOLE_PHOTO = [0.0, 0.0, 1.0, 1.0]


@dataclass(frozen=True)
class Scene:
    """A photo and its annotations."""

    photo: Path
    file: CocoFile
    entry: Entry

    def reading(self) -> AbstractContextManager[None]:
        return reading(self.file.path, f"an annotation of {self.entry.name}")

    def category_names(self) -> dict[Any, str]:
        return {key: name_of(category) for key, category in self.file.categories.items()}

    def objects(self) -> tuple[Tensor, list[Any]]:
        """The boxes and category ids of all annotations but crowds."""
        objects = [record for record in self.entry.annotations if not record.get("iscrowd")]
        with self.reading():
            return boxes_of(objects), [record["category_id"] for record in objects]


def proposals_on(photo: Path, proposer: str) -> Tensor:
    """[N, 4], best first, by Selective Search or from a file of records."""
    path = photo if proposer == SELECTIVE_SEARCH else Path(proposer)
    modified = path.stat().st_mtime_ns if path.exists() else 0  # Part of the caches' keys.
    if proposer == SELECTIVE_SEARCH:
        return _search(photo, modified)
    return listed_under(_read_proposals(path, modified), photo, path)


@functools.lru_cache(maxsize=20_000)
def _search(photo: Path, modified: int) -> Tensor:
    require("classical", "cv2")
    from pyops.models.detection.proposers import SelectiveSearch

    return SelectiveSearch().predict([read_photo(photo)])[0]["boxes"]


@functools.lru_cache(maxsize=2)
def _read_proposals(path: Path, modified: int) -> dict[str, Tensor]:
    records, by_photo = read_json(path), collections.defaultdict(list)
    with reading(path, "a record"):
        for record in sorted(records, key=lambda record: -record.get("score", 0)):
            parts = Path(os.path.normpath(record["file_name"].replace("\\", "/"))).parts
            by_photo[Path(*[part for part in parts if part != ".."]).as_posix()].append(record)
        return {name: boxes_of(listed) for name, listed in by_photo.items()}


@dataclass(frozen=True)
class BoxData:
    crop: int
    #: The category id and name of each label, from label 1 on.
    categories: list[int]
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
    def scenes(dataset: DatasetOptions) -> Sequence[Scene]:
        file, photos = dataset.source.coco()
        return [Scene(photo, file, entry) for photo, entry in photos]

    @classmethod
    def _categories_to_learn(cls, file: CocoFile, names: Sequence[str]) -> list[Record]:
        listed = [category for _, category in sorted(file.categories.items())]
        if unknown := set(names) - set(map(name_of, listed)):
            raise ValueError(f"{file.path} has no category named {min(unknown)!r}")
        return [category for category in listed if not names or name_of(category) in names]

    def _with_extra_fields(self, dataset: DatasetOptions, file: CocoFile) -> Self:
        return self

    @classmethod
    def survey(cls, dataset: DatasetOptions, crop: int) -> Self:
        scenes = cls.scenes(dataset)
        categories = cls._categories_to_learn(scenes[0].file, dataset.class_names)
        ids, names = [int(c["id"]) for c in categories], list(map(name_of, categories))
        data = cls(crop, ids, names, [], proposals=dataset.proposals)
        data = data._with_extra_fields(dataset, scenes[0].file)
        found = []
        for scene in track(scenes):
            view = View.whole(scene.entry.size, crop)
            targets = data._targets(scene, view)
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

    def labels(self, file: CocoFile) -> dict[int, int]:
        """The model's label for each of the file's category ids, matched by name."""
        return file.matching(self.categories, self.names)

    def samples(self, dataset: DatasetOptions) -> Sequence[Scene]:
        scenes = self.scenes(dataset)
        if not self.labels(scenes[0].file):
            raise ValueError(f"{dataset.labels} has none of {self.describe()}")
        return scenes

    def ground_truth(self, file: CocoFile) -> CocoFile:
        """The part of the file that the model is scored against."""
        return file.only(self.labels(file))

    def extra_inputs(self, photo: Path) -> list[Tensor]:
        """What the model's `predict` takes after the photo."""
        return [proposals_on(photo, self.proposals)] if self.proposals else []

    def _targets(self, scene: Scene, view: View) -> Example:
        labels = self.labels(scene.file)
        with scene.reading():
            known = [a for a in scene.entry.annotations if a["category_id"] in labels]
            boxes, is_visible = view.boxes(boxes_of(known))
            is_crowd = torch.tensor([bool(a.get("iscrowd")) for a in known], dtype=torch.bool)
            is_kept = is_visible & ~is_crowd
            kept = [a for a, keep in zip(known, is_kept.tolist(), strict=True) if keep]
            return {
                "boxes": boxes[is_kept],
                "labels": torch.tensor([labels[a["category_id"]] for a in kept]).long(),
                "crowds": boxes[is_crowd],
                **self._extra_targets(scene, kept, view),
            }

    def _extra_targets(self, scene: Scene, objects: list[Record], view: View) -> Example:
        return {}

    def example(self, sample: Scene, rng: random.Random) -> Example:
        size = sample.entry.size
        view = View.random(size, self.crop, rng) if self.augment else View.whole(size, self.crop)
        photo = view.photo(read_photo(sample.photo))
        example = {"photo": jitter_colours(photo, rng) if self.augment else photo}
        if self.proposals:
            boxes, is_visible = view.boxes(proposals_on(sample.photo, self.proposals))
            example["proposals"] = boxes[is_visible]
        return example | self._targets(sample, view)


class AllBoxesData(BoxData):
    """For the models that are scored on every box, whatever its category."""

    def samples(self, dataset: DatasetOptions) -> Sequence[Scene]:
        return self.scenes(dataset)


class MaskData(BoxData):
    iou_types = "bbox", "segm"

    def _extra_targets(self, scene: Scene, objects: list[Record], view: View) -> Example:
        masks = [view.map(mask_of(record, scene.entry.size), False) for record in objects]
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

    @classmethod
    def _categories_to_learn(cls, file: CocoFile, names: Sequence[str]) -> list[Record]:
        return [pose.category_with_keypoints(file)]

    def _with_extra_fields(self, dataset: DatasetOptions, file: CocoFile) -> Self:
        poses = pose.PoseData.survey(dataset, self.crop)
        shared = {name: getattr(poses, name) for name in ("sigmas", "skeleton", "mean_pose")}
        return replace(self, keypoints=poses.names, **shared)

    def describe(self) -> str:
        return f"{super().describe()}; {len(self.keypoints)} keypoints"

    def model_options(self) -> dict[str, Any]:
        return super().model_options() | {"num_keypoints": len(self.keypoints)}

    def output_names(self) -> list[str]:
        return self.names + self.keypoints

    def samples(self, dataset: DatasetOptions) -> Sequence[Scene]:
        scenes = super().samples(dataset)
        pose.category_with_keypoints(scenes[0].file, self.keypoints)
        return scenes

    def ground_truth(self, file: CocoFile) -> CocoFile:
        truth = super().ground_truth(file)
        categories = {key: {"sigmas": self.sigmas} | c for key, c in truth.categories.items()}
        return replace(truth, categories=categories)

    def _extra_targets(self, scene: Scene, objects: list[Record], view: View) -> Example:
        points = torch.zeros(len(objects), len(self.keypoints), 3)
        for row, annotation in zip(points, objects, strict=True):
            row[:] = pose.keypoints_of(annotation, len(self.keypoints))
        points[..., :2] = view.points(points[..., :2])
        if view.is_mirrored:
            flipped = pose.flip_indices(self.keypoints)
            # If the names do not tell left from right, a mirrored photo teaches only boxes.
            points = points[:, flipped] if flipped else points * torch.tensor([1, 1, 0])
        return {"keypoints": points}
