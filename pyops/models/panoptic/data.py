"""COCO's panoptic format as things and stuff."""

import collections
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from pyops.io.classes import Category, ClassTable, Id
from pyops.io.dataset import Annotation, Dataset
from pyops.io.labels import open_panoptic
from pyops.io.panoptic import read_segment_ids
from pyops.io.selection import Selection, select_segments
from pyops.models.common.crops import View
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.model import IGNORED, Example
from pyops.models.detection.data import BoxData, Scene


@dataclass(frozen=True)
class PanopticData(BoxData):
    """`categories` are the things. The labels of stuff follow theirs."""

    stuff: list[Id] = field(default_factory=list)
    stuff_names: list[str] = field(default_factory=list)
    #: The index in `stuff` of the category with the most segments.
    commonest: int = 0

    @staticmethod
    def _open(dataset: DatasetOptions) -> Dataset:
        return open_panoptic(dataset)

    @staticmethod
    def _categories_to_learn(opened: Dataset, dataset: DatasetOptions) -> list[Category]:
        return [category for category in opened.categories.values() if category.isthing]

    def _select(self, opened: Dataset, dataset: DatasetOptions) -> Selection:
        return select_segments(opened, self.table)

    def _with_extra_fields(self, opened: Dataset, dataset: DatasetOptions) -> Self:
        stuff = [key for key, category in opened.categories.items() if not category.isthing]
        if not stuff:
            raise ValueError(f"{opened.path} has no category of stuff. Train mask_rcnn on things")
        for image in opened.images:
            read_segment_ids(image)  # So that a wrong map is found before training starts.
        names = [opened.categories[key].label for key in stuff]
        counts = collections.Counter(segment.category_id for segment in opened.annotations())
        commonest = stuff.index(max(stuff, key=lambda key: counts[key]))
        return replace(self, stuff=stuff, stuff_names=names, commonest=commonest)

    def describe(self) -> str:
        return f"{super().describe()}; and {len(self.stuff)} of stuff"

    def model_options(self) -> dict[str, Any]:
        return super().model_options() | {"num_stuff": len(self.stuff)}

    def output_names(self) -> list[str]:
        return self.names + self.stuff_names

    @property
    def table(self) -> ClassTable:
        return ClassTable.of(self.categories + self.stuff, self.names + self.stuff_names)

    def with_ids_of(self, categories: Collection[Category]) -> Self:
        ids, count = self.table.ids_in(categories), len(self.categories)
        return replace(self, categories=ids[:count], stuff=ids[count:])

    def _extra_targets(self, scene: Scene, objects: list[Annotation], view: View) -> Example:
        ids = view.map(read_segment_ids(scene.image), 0)
        stuff = torch.full_like(ids, IGNORED)
        for segment in scene.image.annotations:  # All things have the label 0.
            stuff[ids == segment.segment_id] = max(scene.label(segment) - len(self.categories), 0)
        thing_ids = torch.tensor([segment.segment_id for segment in objects]).long()
        return {"masks": ids == thing_ids[:, None, None], "stuff": stuff}
