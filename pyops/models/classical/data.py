"""Label maps for scoring clusters, and frames with colour and depth for LINEMOD."""

import functools
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from pyops.io import folders
from pyops.io.dataset import Dataset
from pyops.io.images import Photo, read_depth
from pyops.io.selection import Selection, select
from pyops.io.source import require_map_fits
from pyops.io.summary import Samples
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.model import Example
from pyops.models.detection.data import MaskData, Scene
from pyops.models.segmentation.data import Sample, SegmentationData, open_samples


class ClusteringData(SegmentationData):
    @classmethod
    def from_model(cls, model: Any) -> Self:
        return cls(0, [], [], [], [], 0, [])

    def samples(self, dataset: DatasetOptions) -> Samples[Sample]:
        """Clusters have no classes, so the dataset that they are scored on can supply them."""
        if self.values and dataset.ignore_label is None:
            return super().samples(dataset)
        return open_samples(dataset, None)


@dataclass(frozen=True)
class TemplateData(MaskData):
    #: The folder or pattern of the depth maps.
    depths: str = ""

    iou_types = ("bbox",)

    def _with_extra_fields(self, opened: Dataset, dataset: DatasetOptions) -> Self:
        if not dataset.depths:
            raise ValueError("give --depths, the folder or pattern of the photos' depth maps")
        return replace(self, depths=dataset.depths)

    @functools.cached_property
    def _maps(self) -> dict[str, Path]:
        return folders.by_name(folders.list_images_at(Path(self.depths)))

    def extra_inputs(self, photo: Photo) -> list[Tensor]:
        path = folders.file_of(photo.path, self._maps, Path(self.depths))
        require_map_fits(photo, path)
        return [read_depth(path, use_exif=photo.use_exif)]

    def _select(self, opened: Dataset, dataset: DatasetOptions) -> Selection:
        """An object with no outline fills its box."""
        return select(
            opened,
            self.table,
            ["bbox", "segmentation"],
            names=dataset.names(),
            crowds=dataset.crowds,
            fill_boxes=True,
        )

    def example(self, sample: Scene, rng: random.Random) -> Example:
        """At the photo's own size, because templates are matched at one scale."""
        full_size = replace(self, crop=max(sample.size))
        (depth,) = self.extra_inputs(sample.photo)
        return MaskData.example(full_size, sample, rng) | {"depth": depth}
