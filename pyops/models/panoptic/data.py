"""COCO's panoptic format as things and stuff."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from pyops.data import panoptic
from pyops.data.coco import CocoFile, Record, name_of, reading
from pyops.models.common.crops import View
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.model import IGNORED, Example
from pyops.models.detection.data import BoxData, Scene


def segment_ids(scene: Scene) -> Tensor:
    """Each pixel's segment id."""
    if not scene.entry.annotations:
        return torch.zeros(scene.entry.size, dtype=torch.int64)
    ids = panoptic.read_ids(path := scene.entry.annotations[0]["map"])
    if ids.shape != scene.entry.size:
        raise ValueError(f"{path} must have the size of {scene.photo}")
    return ids


@dataclass(frozen=True)
class PanopticData(BoxData):
    """`categories` are the things. The labels of stuff follow theirs."""

    stuff: list[int] = field(default_factory=list)
    stuff_names: list[str] = field(default_factory=list)
    #: The index in `stuff` of the category with the most segments.
    commonest: int = 0

    @staticmethod
    def scenes(dataset: DatasetOptions) -> list[Scene]:
        file, photos = dataset.source.coco(panoptic.read_as_objects)
        return [Scene(photo, file, entry) for photo, entry in photos]

    @classmethod
    def _categories_to_learn(cls, file: CocoFile, names: Any) -> list[Record]:
        with reading(file.path, "a category"):
            return [c for c in super()._categories_to_learn(file, names) if c["isthing"]]

    def _with_extra_fields(self, dataset: DatasetOptions, file: CocoFile) -> Self:
        stuff = sorted(set(file.categories) - set(self.categories))
        if not stuff:
            raise ValueError(f"{file.path} has no category of stuff. Train mask_rcnn on things")
        names = [name_of(file.categories[key]) for key in stuff]
        used = [segment["category_id"] for entry in file.entries for segment in entry.annotations]
        commonest = stuff.index(max(stuff, key=used.count))
        return replace(self, stuff=stuff, stuff_names=names, commonest=commonest)

    def describe(self) -> str:
        return f"{super().describe()}; and {len(self.stuff)} of stuff"

    def model_options(self) -> dict[str, Any]:
        return super().model_options() | {"num_stuff": len(self.stuff)}

    def output_names(self) -> list[str]:
        return self.names + self.stuff_names

    def segment_labels(self, file: CocoFile) -> dict[int, int]:
        """`labels`, for things and stuff."""
        return file.matching(self.categories + self.stuff, self.names + self.stuff_names)

    def _extra_targets(self, scene: Scene, objects: list[Record], view: View) -> Example:
        ids = view.map(segment_ids(scene), 0)
        stuff = torch.full_like(ids, IGNORED)
        labels = scene.file.matching(self.stuff, self.stuff_names)
        for segment in scene.entry.annotations:
            stuff[ids == segment["id"]] = labels.get(segment["category_id"], 0)
        thing_ids = torch.tensor([segment["id"] for segment in objects]).long()
        return {"masks": ids == thing_ids[:, None, None], "stuff": stuff}
