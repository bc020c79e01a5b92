"""One partition of a photo into objects and stuff."""

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyops.data import crops
from pyops.data.coco import CocoFile, Record, name_of, reading
from pyops.data.images import read_photo
from pyops.data.panoptic import as_colours
from pyops.data.scenes import PanopticScene
from pyops.data.source import Source
from pyops.metrics import PanopticQuality
from pyops.models.base import IGNORED, Example
from pyops.tasks import drawing
from pyops.tasks.base import Hints, Prediction, Prompts, Report
from pyops.tasks.instances import Instances

_SCORES = "pq", "sq", "rq", "pq_things", "pq_stuff"
_SEGMENT = "id", "category_id", "area", "bbox", "iscrowd", "score"


@dataclass(frozen=True)
class Panoptic(Instances):
    """The categories are the things. Stuff's labels follow theirs."""

    stuff: list[int] = field(default_factory=list)
    stuff_names: list[str] = field(default_factory=list)
    #: The place in `stuff` of the one with the most segments.
    commonest: int = 0

    options = "augment", "ids"
    scene = PanopticScene
    maps_folder = "panoptic"

    @classmethod
    def _wanted(cls, file: CocoFile, hints: Hints) -> list[Record]:
        with reading(file.path, "a category"):
            return [own for own in super()._wanted(file, hints) if own["isthing"]]

    def _further_fields(self, source: Source, file: CocoFile) -> dict[str, Any]:
        stuff = sorted(set(file.categories) - set(self.categories))
        if not stuff:
            raise ValueError(f"{file.path} has no category of stuff. Train mask_rcnn on things")
        kinds = [own["category_id"] for entry in file.entries for own in entry.annotations]
        return {
            "stuff": stuff,
            "stuff_names": [name_of(file.categories[key]) for key in stuff],
            "commonest": stuff.index(max(stuff, key=kinds.count)),
        }

    def describe(self) -> str:
        return f"{super().describe()}; and {len(self.stuff)} of stuff"

    def model_options(self) -> dict[str, Any]:
        return super().model_options() | {"num_stuff": len(self.stuff)}

    def _further_targets(self, scene: Any, objects: list[Record], view: crops.View) -> Example:
        ids = view.map(scene.ids(), 0)
        stuff = torch.full_like(ids, IGNORED)
        labels = scene.file.matching(self.stuff, self.stuff_names)
        for segment in scene.entry.annotations:
            stuff[ids == segment["id"]] = labels.get(segment["category_id"], 0)
        listed = torch.tensor([own["id"] for own in objects]).long()
        return {"masks": ids == listed[:, None, None], "stuff": stuff}

    def _categories(self) -> list[Record]:
        pairs = zip(self.categories + self.stuff, self.names + self.stuff_names, strict=True)
        return [
            {"id": key, "name": name, "isthing": int(place < len(self.categories))}
            for place, (key, name) in enumerate(pairs)
        ]

    def evaluate(self, model: Any, items: Iterable[Any]) -> Report:
        scenes = iter(items)
        first: PanopticScene = next(scenes)
        file, listed = first.file, list(first.file.categories.values())
        labels = file.matching(self.categories + self.stuff, self.names + self.stuff_names)
        keys = {label: key for key, label in labels.items()}
        with reading(file.path, "a category"):
            metric, baseline = PanopticQuality(listed), PanopticQuality(listed)

        def add(to: PanopticQuality, ids: Tensor, labels: list[int], *truth: Any) -> None:
            own = [{"id": n, "category_id": keys[k]} for n, k in enumerate(labels, 1) if k in keys]
            known = torch.tensor([False, *[label in keys for label in labels]])
            to.update(ids * known[ids], own, *truth)

        for scene in itertools.chain([first], scenes):
            found = self._find(model, scene.photo, read_photo(scene.photo))
            with scene.reading():
                truth = scene.ids(), scene.entry.annotations
                add(metric, found["ids"].cpu(), found["labels"].tolist(), *truth)
            usual = len(self.categories) + 1 + self.commonest
            add(baseline, torch.ones_like(truth[0]), [usual], *truth)
        scores, trivial = metric.compute(), baseline.compute()
        return Report(
            "by the rules of COCO's panoptic task",
            {name: float(scores[name]) for name in _SCORES},
            "the commonest stuff",
            {name: float(trivial[name]) for name in _SCORES},
            metric.rows(scores, listed),
        )

    def predict(self, model: Any, photo: Path, prompts: Prompts) -> Prediction:
        picture = read_photo(photo)
        found = self._find(model, photo, picture)
        ids = found.pop("ids").cpu()
        areas = ids.flatten().bincount().tolist()
        every = dataclasses.replace(
            self, categories=self.categories + self.stuff, names=self.names + self.stuff_names
        )
        records = [
            record | {"id": number, "area": areas[number], "iscrowd": 0}
            for number, record in enumerate(every._records(found, 0), 1)
        ]
        coloured = drawing.classes_on(picture, (ids - 1).clamp(min=0), len(records) + 1)
        overlay = drawing.objects_on(coloured.where(ids > 0, picture), records)
        # A photo that is all void still has its map, and so needs a record.
        return Prediction(overlay, records or [Record()], {"png": as_colours(ids)})

    def further_files(self, records: list[Record], folder: Path) -> dict[str, Any]:
        annotations = []
        for path, group in itertools.groupby(records, lambda record: record["map"]):
            own, name = list(group), Path(path).relative_to(folder / self.maps_folder).as_posix()
            segments = [{key: record[key] for key in _SEGMENT} for record in own if "id" in record]
            image_id = own[0].get("image_id", name.removesuffix(".png"))
            annotations.append({"image_id": image_id, "file_name": name, "segments_info": segments})
        content = {"annotations": annotations, "categories": self._categories()}
        return {f"{self.maps_folder}.json": content}
