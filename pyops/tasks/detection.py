"""Objects' boxes and categories."""

import dataclasses
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

import pyops
from pyops._extras import require
from pyops.data import crops
from pyops.data.coco import CocoFile, Record, boxes_of, name_of
from pyops.data.images import read_photo
from pyops.data.scenes import Scene
from pyops.data.source import Source
from pyops.models.base import Detections, Example
from pyops.tasks import drawing
from pyops.tasks.base import Hints, Prediction, Prompts, Report, Task, Track, device_of, first_few
from pyops.tasks.proposers import SEARCH, proposals_on

_WHOLE = [0.0, 0.0, 1.0, 1.0]
_PREFIXES = {"bbox": "box", "segm": "mask", "keypoints": "keypoint"}


@dataclass(frozen=True)
class Detection(Task):
    #: The id and name of each label, from 1 on.
    categories: list[int]
    names: list[str]
    #: Each label's median box, as fractions of the photo.
    usual_boxes: list[list[float]]
    augment: bool = False
    #: Where they come from, if the model takes any.
    proposals: str | None = None

    usual_crop = 640
    options: ClassVar[tuple[str, ...]] = "class_names", "augment", "min_score", "ids"
    scene: ClassVar[type[Scene]] = Scene
    iou_types: ClassVar[tuple[str, ...]] = ("bbox",)

    @classmethod
    def of(cls, model: Any) -> Self:
        count = len(model.names)
        return cls(0, list(range(1, count + 1)), list(model.names), [_WHOLE] * count)

    @classmethod
    def _wanted(cls, file: CocoFile, hints: Hints) -> list[Record]:
        """The categories to learn."""
        listed = [own for _, own in sorted(file.categories.items())]
        if unknown := set(hints.class_names) - set(map(name_of, listed)):
            raise ValueError(f"{file.path} has no category named {min(unknown)!r}")
        return [own for own in listed if name_of(own) in (hints.class_names or [name_of(own)])]

    @classmethod
    def survey(cls, source: Source, crop: int, hints: Hints, track: Track) -> Self:
        scenes = cls.scene.all_of(source)
        wanted = cls._wanted(scenes[0].file, hints)
        keys, names = [int(own["id"]) for own in wanted], list(map(name_of, wanted))
        task = cls(crop, keys, names, [], hints.augment, hints.proposals)
        task = dataclasses.replace(task, **task._further_fields(source, scenes[0].file))
        shares, labels = [], []
        for scene in track(scenes):
            view = crops.View.whole(scene.entry.size, crop)
            objects = task._objects(scene, view)
            shares.append(objects["boxes"] / torch.tensor(view.size[::-1] * 2))
            labels.append(objects["labels"])
            if hints.proposals and hints.proposals != SEARCH:
                proposals_on(scene.photo, hints.proposals)
        boxes, kinds = torch.cat(shares), torch.cat(labels)
        if len(boxes) == 0:
            raise ValueError(f"{source.labels} has no object to learn on these photos")
        own = [boxes[kinds == label] for label in range(1, len(keys) + 1)]
        usual = [some.median(dim=0).values.tolist() if len(some) else _WHOLE for some in own]
        return dataclasses.replace(task, usual_boxes=usual)

    def _further_fields(self, source: Source, file: CocoFile) -> dict[str, Any]:
        return {}

    def describe(self) -> str:
        return f"the categories {first_few(self.names)}"

    def model_options(self) -> dict[str, Any]:
        return {"num_classes": len(self.categories), "size": self.crop}

    def labels(self, file: CocoFile) -> dict[int, int]:
        """The label of each of the file's categories that the model has, known by its name."""
        return file.matching(self.categories, self.names)

    def items(self, source: Source) -> Sequence[Scene]:
        scenes = self.scene.all_of(source)
        if not self.labels(scenes[0].file):
            raise ValueError(f"{source.labels} has none of {self.describe()}")
        return scenes

    def _objects(self, scene: Scene, view: crops.View) -> Example:
        labels = self.labels(scene.file)
        with scene.reading():
            known = [own for own in scene.entry.annotations if own["category_id"] in labels]
            boxes, is_seen = view.boxes(boxes_of(known))
            is_crowd = torch.tensor([bool(own.get("iscrowd")) for own in known], dtype=torch.bool)
            is_kept = is_seen & ~is_crowd
            kept = [own for own, keep in zip(known, is_kept.tolist(), strict=True) if keep]
            return {
                "boxes": boxes[is_kept],
                "labels": torch.tensor([labels[own["category_id"]] for own in kept]).long(),
                "crowds": boxes[is_crowd],
                **self._further_targets(scene, kept, view),
            }

    def _further_targets(self, scene: Scene, objects: list[Record], view: crops.View) -> Example:
        return {}

    def example(self, item: Scene, chance: random.Random) -> Example:
        photo, size = read_photo(item.photo), item.entry.size
        if self.augment:
            view = crops.View.random(size, self.crop, chance)
            photo = crops.recoloured(view.photo(photo), chance)
        else:
            view = crops.View.whole(size, self.crop)
            photo = view.photo(photo)
        example = {"photo": photo, **self._objects(item, view)}
        if self.proposals:
            boxes, is_seen = view.boxes(proposals_on(item.photo, self.proposals))
            example["proposals"] = boxes[is_seen]
        return example

    @staticmethod
    def collate(examples: list[Example]) -> list[Example]:
        return examples

    def _find(self, model: Any, photo: Path, picture: Tensor) -> Detections:
        given = [picture, *([proposals_on(photo, self.proposals)] if self.proposals else [])]
        return model.predict(*[[own.to(device_of(model))] for own in given])[0]

    def _guess(self, size: tuple[int, int]) -> Detections:
        """What the baseline finds."""
        boxes = torch.tensor(self.usual_boxes).float() * torch.tensor(size[::-1]).repeat(2)
        labels = torch.arange(len(boxes)) + 1
        return {"boxes": boxes, "labels": labels, "scores": torch.ones(len(boxes))}

    def _truth(self, file: CocoFile) -> CocoFile:
        """What is scored against."""
        return file.only(self.labels(file))

    def _scores(
        self, truth: CocoFile, ids: set[Any], records: list[Record]
    ) -> tuple[dict[str, float], list[Record]]:
        from pyops.metrics._coco import Comparison

        scores, rows = dict[str, float](), dict[int, Record]()
        for kind in self.iou_types:
            # COCO's tools take a result's area from the first of these that it has.
            others = {"bbox": ("segmentation", "keypoints")}.get(kind, ("bbox",))
            own = [{k: v for k, v in record.items() if k not in others} for record in records]
            comparison = Comparison(truth, own, kind, image_ids=ids)
            summary, prefix = comparison.summary(), _PREFIXES[kind]
            scores |= {f"{prefix}_ap": summary.stats[0], f"{prefix}_ap50": summary.stats[1]}
            scores |= comparison.areas()
            for row in summary.classes:
                figures = {f"{prefix}_{name}": float(row[name]) for name in ("ap", "ap50")}
                rows.setdefault(row["id"], {"name": row["name"]}).update(figures)
        blank = {f"{_PREFIXES[kind]}_{n}": None for kind in self.iou_types for n in ("ap", "ap50")}
        return scores, [{"name": None} | blank | row for row in rows.values()]

    def evaluate(self, model: Any, items: Iterable[Scene]) -> Report:
        require("models", "hotcoco")
        found, guessed, ids = list[Record](), list[Record](), set()
        for scene in items:
            ids.add(scene.entry.id)
            keys = {label: key for key, label in self.labels(scene.file).items()}
            own = self._find(model, scene.photo, read_photo(scene.photo))
            for records, outputs in (found, own), (guessed, self._guess(scene.entry.size)):
                records += [
                    record | {"category_id": keys[record["category_id"]]}
                    for record in pyops.to_coco([outputs], [scene.entry.id])
                    if record["category_id"] in keys
                ]
        truth = self._truth(scene.file)
        scores, rows = self._scores(truth, ids, found)
        return Report(
            f"by COCO's rules, over the {len(rows)} of the model's categories that occur",
            scores,
            "each category's usual box" if self.crop else "the whole photo",
            self._scores(truth, ids, guessed)[0],
            rows,
        )

    def _records(self, found: Detections, min_score: float) -> list[Record]:
        return [
            {"name": self.names[record["category_id"] - 1]}
            | {key: own for key, own in record.items() if key != "image_id"}
            | {"category_id": self.categories[record["category_id"] - 1]}
            for record in pyops.to_coco([found], [0])
            if record["score"] >= min_score and self.names[record["category_id"] - 1]
        ]

    def _drawn(self, picture: Tensor, records: list[Record]) -> Tensor:
        return drawing.objects_on(picture, records)

    def predict(self, model: Any, photo: Path, prompts: Prompts) -> Prediction:
        picture = read_photo(photo)
        records = self._records(self._find(model, photo, picture), prompts.min_score)
        return Prediction(self._drawn(picture, records), records)
