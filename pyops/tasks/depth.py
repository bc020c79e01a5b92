"""A depth for each pixel, in the unit of the training maps."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from pyops.data import crops
from pyops.data.images import read_photo, read_values
from pyops.data.source import Source
from pyops.metrics.depth import DepthErrors, is_measured
from pyops.models.base import Example
from pyops.tasks import drawing
from pyops.tasks.base import Hints, Prediction, Prompts, Report, Task, Track, device_of

_MEAN_SIZE = (30, 40)
# Besides 0, some sensors write the largest 16-bit number where they saw nothing.
_SATURATED = 65535


def read_depth(path: Path) -> Tensor:
    """Float32 [H, W], and 0 where it is missing."""
    depth = read_values(path).float()
    return depth.where(is_measured(depth) & (depth != _SATURATED), 0)


@dataclass(frozen=True)
class Depth(Task):
    mean_map: list[list[float]]

    options = ("align",)
    usual_crop = 192

    @classmethod
    def survey(cls, source: Source, crop: int, hints: Hints, track: Track) -> Self:
        sums = torch.zeros(2, *_MEAN_SIZE, dtype=torch.float64)
        for _, path in track(source.pairs()):
            depth = read_depth(path)
            sums += F.adaptive_avg_pool2d(torch.stack([depth, depth > 0]), _MEAN_SIZE)
        if not sums[1].any():
            raise ValueError(f"the maps in {source.labels} have no depth above 0")
        return cls(
            crop, (sums[0] / sums[1]).nan_to_num(float(sums[0].sum() / sums[1].sum())).tolist()
        )

    def _typical(self) -> float:
        return float(torch.tensor(self.mean_map).mean())

    def describe(self) -> str:
        return f"a mean depth of {self._typical():.4g}, in the maps' unit"

    def adapt(self, model: Any) -> None:
        model.unit.fill_(self._typical())

    def items(self, source: Source) -> Sequence[tuple[Path, Path]]:
        return source.pairs()

    def example(self, item: tuple[Path, Path], chance: random.Random) -> Example:
        """Most of the photo, because where a pixel lies says much about its depth."""
        photo, depth = read_photo(item[0]), read_depth(item[1])
        height, width = [side * chance.uniform(0.8, 1) for side in depth.shape]
        box = crops.random_box(depth.shape, height, width, chance)
        example = {
            "photo": crops.recoloured(crops.cut_photo(photo, box[None], self.crop)[0], chance),
            "depth": crops.cut_map(depth, box, self.crop // 2, 0),
        }
        return crops.perhaps_mirrored(example, chance)

    def _depth(self, model: Any, photo: Tensor) -> Tensor:
        return model.predict(
            crops.resized(photo, self.crop).to(device_of(model)), photo.shape[1:]
        ).cpu()

    def evaluate(self, model: Any, items: Iterable[tuple[Path, Path]]) -> Report:
        metric, baseline = DepthErrors(model.alignment), DepthErrors(model.alignment)
        mean_map = torch.tensor(self.mean_map)[None, None]
        for photo, path in items:
            target = read_depth(path)[None]
            metric.update(self._depth(model, read_photo(photo)), target)
            baseline.update(F.interpolate(mean_map, target.shape[1:], mode="bilinear")[0], target)
        scores, trivial = [
            {k: float(v) for k, v in m.compute().items()} for m in (metric, baseline)
        ]
        method = f"the mean over photos, with the alignment {model.alignment!r}"
        return Report(method, scores, "the mean depth map", trivial)

    def predict(self, model: Any, photo: Path, prompts: Prompts) -> Prediction:
        picture = read_photo(photo)
        depth = self._depth(model, picture)[0]
        record = {
            "nearest": float(depth.min()),
            "farthest": float(depth.max()),
            "alignment": model.alignment,
        }
        return Prediction(drawing.depth_on(picture, depth), [record], {"depth.tif": depth})
