"""Photos with their depth maps."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from pyops.data.images import read_photo, read_values
from pyops.metrics.depth import is_measured
from pyops.models.common import crops
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.model import Example
from pyops.models.common.progress import track

_MEAN_MAP_SIZE = (30, 40)
# Besides 0, some sensors write the largest 16-bit number where they saw nothing.
_SATURATED = 65535


def read_depth(path: Path) -> Tensor:
    """Float32 [H, W], and 0 where it is missing."""
    depth = read_values(path).float()
    return depth.where(is_measured(depth) & (depth != _SATURATED), 0)


class Sample(NamedTuple):
    photo: Path
    depth: Path


@dataclass(frozen=True)
class DepthData:
    crop: int
    mean_map: list[list[float]]

    @classmethod
    def survey(cls, dataset: DatasetOptions, crop: int) -> Self:
        sums = torch.zeros(2, *_MEAN_MAP_SIZE, dtype=torch.float64)
        for _, path in track(dataset.source.pairs()):
            depth = read_depth(path)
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

    def samples(self, dataset: DatasetOptions) -> list[Sample]:
        return [Sample(*pair) for pair in dataset.source.pairs()]

    def example(self, sample: Sample, rng: random.Random) -> Example:
        """Most of the photo, because a pixel's position says much about its depth."""
        photo, depth = read_photo(sample.photo), read_depth(sample.depth)
        height, width = [side * rng.uniform(0.8, 1) for side in depth.shape]
        box = crops.random_box(depth.shape, height, width, rng)
        example = {
            "photo": crops.jitter_colours(crops.cut_photo(photo, box[None], self.crop)[0], rng),
            "depth": crops.cut_map(depth, box, self.crop // 2, 0),
        }
        return crops.random_flip(example, rng)
