"""Photos with their depth maps."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from pyops.io.dataset import Dataset
from pyops.io.images import Photo, read_depth, read_photo
from pyops.io.labels import open_maps
from pyops.io.summary import ClassCount, LeftOut, Samples, Summary
from pyops.models.common import crops
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.model import Example
from pyops.models.common.progress import track

_MEAN_MAP_SIZE = (30, 40)


class Sample(NamedTuple):
    photo: Photo
    map_file: Path

    def read(self) -> Tensor:
        """Float32 [H, W], and 0 where the depth is missing."""
        return read_depth(self.map_file, use_exif=self.photo.use_exif)


def _samples(maps: Dataset) -> list[Sample]:
    return [
        Sample(image.require_photo(), image.label_file) for image in maps.images if image.label_file
    ]


def _summary(maps: Dataset) -> Summary:
    measured, missing, ranges = 0, 0, []
    for sample in _samples(maps):
        depth = sample.read()
        known = depth[depth > 0]
        measured, missing = measured + len(known), missing + depth.numel() - len(known)
        if len(known):
            ranges.append((float(known.min()), float(known.max())))
    if not ranges:
        raise ValueError(f"the maps in {maps.path} have no depth above 0")
    stored_as = f"{min(low for low, _ in ranges):g} to {max(high for _, high in ranges):g}"
    classes, left_out = [ClassCount("depth", stored_as, measured, len(ranges))], list(maps.left_out)
    if missing:
        left_out.append(LeftOut("", missing, "pixels", "no depth"))
    return Summary(str(maps.path), "depth maps", len(maps.images), "pixels", classes, left_out)


@dataclass(frozen=True)
class DepthData:
    crop: int
    mean_map: list[list[float]]

    @classmethod
    def survey(cls, dataset: DatasetOptions, crop: int) -> Self:
        sums = torch.zeros(2, *_MEAN_MAP_SIZE, dtype=torch.float64)
        for sample in track(_samples(open_maps(dataset))):
            depth = sample.read()
            sums += F.adaptive_avg_pool2d(torch.stack([depth, depth > 0]), _MEAN_MAP_SIZE)
        total, measured = sums
        if not measured.any():
            raise ValueError(f"the maps in {dataset.labels} have no depth above 0")
        return cls(crop, (total / measured).nan_to_num(total.sum() / measured.sum()).tolist())

    @property
    def mean_depth(self) -> float:
        return float(torch.tensor(self.mean_map).mean())

    def describe(self) -> str:
        return f"a mean depth of {self.mean_depth:.4g}, in the maps' unit"

    def model_options(self) -> dict[str, Any]:
        return {}

    def output_names(self) -> list[str]:
        return []

    def samples(self, dataset: DatasetOptions) -> Samples[Sample]:
        maps = open_maps(dataset)
        return Samples(_samples(maps), _summary(maps))

    def example(self, sample: Sample, rng: random.Random) -> Example:
        """Most of the photo, because a pixel's position says much about its depth."""
        photo, depth = read_photo(sample.photo), sample.read()
        height, width = [side * rng.uniform(0.8, 1) for side in depth.shape]
        box = crops.random_box(depth.shape, height, width, rng)
        example = {
            "photo": crops.jitter_colours(crops.cut_photo(photo, box[None], self.crop)[0], rng),
            "depth": crops.cut_map(depth, box, self.crop // 2, 0),
        }
        return crops.random_flip(example, rng)
