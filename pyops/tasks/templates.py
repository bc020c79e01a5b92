"""Known objects in frames that have colour and depth."""

import dataclasses
import functools
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from pyops.data import folders
from pyops.data.coco import CocoFile, Record, box_of, mask_of
from pyops.data.crops import View
from pyops.data.scenes import Scene
from pyops.data.source import Source, require_size
from pyops.models.base import Detections, Example
from pyops.tasks.base import Hints, Track
from pyops.tasks.depth import read_depth
from pyops.tasks.detection import Detection


def _centre(record: Record) -> Tensor:
    return box_of(record).view(2, 2).mean(dim=0)


@dataclass(frozen=True)
class Templates(Detection):
    #: The folder or pattern of the depth maps.
    depths: str = ""

    options = "class_names", "min_score", "ids", "depths"

    @classmethod
    def survey(cls, source: Source, crop: int, hints: Hints, track: Track) -> Self:
        if not hints.depths:
            raise ValueError("give --depths, the folder or pattern of the photos' depth maps")
        task = dataclasses.replace(super().survey(source, crop, hints, track), depths=hints.depths)
        for scene in track(task.items(source)):
            task._depth(scene.photo)
        return task

    @functools.cached_property
    def _maps(self) -> dict[str, Path]:
        return folders.by_name(Path(self.depths))

    def _depth(self, photo: Path) -> Tensor:
        depth = read_depth(path := folders.map_of(photo, self._maps, Path(self.depths)))
        require_size(photo, (depth.shape[0], depth.shape[1]), path)
        return depth

    def inputs(self, paths: Sequence[Path]) -> list[Path]:
        """Depth maps often lie beside their photos."""
        maps = {path.resolve() for path in self._maps.values()}
        if photos := [path for path in super().inputs(paths) if path.resolve() not in maps]:
            return photos
        raise ValueError(f"there are only depth maps in {paths[0]}")

    def _further_targets(self, scene: Scene, objects: list[Record], view: View) -> Example:
        """An object with no outline fills its box."""
        masks = torch.zeros(len(objects), *view.size, dtype=torch.bool)
        for mask, own in zip(masks, objects, strict=True):
            x1, y1, x2, y2 = box_of(own).tolist()
            outline = own.get("segmentation") or [[x1, y1, x2, y1, x2, y2, x1, y2]]
            mask[:] = view.map(mask_of({"segmentation": outline}, scene.entry.size), False)
        return {"masks": masks}

    def example(self, item: Scene, chance: random.Random) -> Example:
        """At its own size, at which it is also searched."""
        whole = dataclasses.replace(self, crop=max(item.entry.size))
        return Detection.example(whole, item, chance) | {"depth": self._depth(item.photo)}

    def _find(self, model: Any, photo: Path, picture: Tensor) -> Detections:
        return model.predict([picture], [self._depth(photo)])[0]

    def _scores(
        self, truth: CocoFile, ids: set[Any], records: list[Record]
    ) -> tuple[dict[str, float], list[Record]]:
        """Also the pixels between the centres of each object and of its nearest find.

        Of a category on a photo, only as many of the best finds count as there are objects.
        """
        finds: dict[tuple[Any, int], list[Tensor]] = {}
        for record in sorted(records, key=lambda record: -record["score"]):
            finds.setdefault((record["image_id"], record["category_id"]), []).append(
                _centre(record)
            )
        errors = []
        for entry in (entry for entry in truth.entries if entry.id in ids):
            kinds = [own["category_id"] for own in entry.annotations]
            for kind, own in zip(kinds, entry.annotations, strict=True):
                best = finds.get((entry.id, kind), [])[: kinds.count(kind)]
                errors.append(min((float(c.dist(_centre(own))) for c in best), default=torch.inf))
        scores, rows = super()._scores(truth, ids, records)
        errors = errors or [torch.nan]
        return {
            "median_error": statistics.median(errors),
            "worst_error": max(errors),
        } | scores, rows
