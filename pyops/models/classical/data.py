"""Label maps for scoring clusters, and frames with colour and depth for LINEMOD."""

import functools
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from pyops.data import folders
from pyops.data.coco import CocoFile, Record, box_of, mask_of
from pyops.data.source import require_size
from pyops.models.common.crops import View
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.model import Example
from pyops.models.depth.data import read_depth
from pyops.models.detection.data import BoxData, Scene
from pyops.models.segmentation.data import Sample, SegmentationData


class ClusteringData(SegmentationData):
    @classmethod
    def from_model(cls, model: Any) -> Self:
        return cls(0, [], [], [], [], 0, [])

    def samples(self, dataset: DatasetOptions) -> list[Sample]:
        """Clusters have no classes, so the dataset that they are scored on can supply them."""
        if self.values and dataset.ignore_label is None:
            return super().samples(dataset)
        return SegmentationData.survey(dataset, self.crop).samples(dataset)


@dataclass(frozen=True)
class TemplateData(BoxData):
    #: The folder or pattern of the depth maps.
    depths: str = ""

    def _with_extra_fields(self, dataset: DatasetOptions, file: CocoFile) -> Self:
        if not dataset.depths:
            raise ValueError("give --depths, the folder or pattern of the photos' depth maps")
        return replace(self, depths=dataset.depths)

    @functools.cached_property
    def _maps(self) -> dict[str, Path]:
        return folders.by_name(Path(self.depths))

    def extra_inputs(self, photo: Path) -> list[Tensor]:
        depth = read_depth(path := folders.map_of(photo, self._maps, Path(self.depths)))
        require_size(photo, (depth.shape[0], depth.shape[1]), path)
        return [depth]

    def _extra_targets(self, scene: Scene, objects: list[Record], view: View) -> Example:
        """An object with no outline fills its box."""
        masks = torch.zeros(len(objects), *view.size, dtype=torch.bool)
        for mask, record in zip(masks, objects, strict=True):
            x1, y1, x2, y2 = box_of(record).tolist()
            outline = record.get("segmentation") or [[x1, y1, x2, y1, x2, y2, x1, y2]]
            mask[:] = view.map(mask_of({"segmentation": outline}, scene.entry.size), False)
        return {"masks": masks}

    def example(self, sample: Scene, rng: random.Random) -> Example:
        """At the photo's own size, because templates are matched at one scale."""
        full_size = replace(self, crop=max(sample.entry.size))
        (depth,) = self.extra_inputs(sample.photo)
        return BoxData.example(full_size, sample, rng) | {"depth": depth}
