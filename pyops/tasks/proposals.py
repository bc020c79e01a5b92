"""Boxes that may hold an object, scored by their recall."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from pyops.data.coco import boxes_of
from pyops.data.images import read_photo
from pyops.data.scenes import Scene
from pyops.data.source import Source
from pyops.tasks import drawing
from pyops.tasks.base import Prediction, Prompts, Report, rows_of
from pyops.tasks.detection import Detection

_NUMBERS, _DRAWN = [1, 3, 10, 30, 100, 300, 1000, 3000], 20


def _best_overlaps(boxes: Tensor, objects: Tensor) -> Tensor:
    """[numbers, objects]: among so many of the first boxes."""
    overlaps = F.pad(box_iou(boxes, objects), (0, 0, 0, 1))
    return torch.stack([overlaps[:number].amax(dim=0) for number in _NUMBERS])


@dataclass(frozen=True)
class Proposals(Detection):
    options = ("ids",)

    def items(self, source: Source) -> Sequence[Scene]:
        return Scene.all_of(source)

    def evaluate(self, model: Any, items: Iterable[Scene]) -> Report:
        parts, most, chance = [], 1, torch.Generator().manual_seed(0)
        for scene in items:
            with scene.reading():
                objects = boxes_of(
                    [own for own in scene.entry.annotations if not own.get("iscrowd")]
                )
            boxes = model.predict([read_photo(scene.photo)])[0]["boxes"]
            corners = torch.rand(len(boxes), 2, 2, generator=chance).sort(dim=1).values
            guessed = (corners * torch.tensor(scene.entry.size[::-1])).flatten(1)
            parts.append(torch.stack([_best_overlaps(own, objects) for own in (boxes, guessed)]))
            most = max(most, len(boxes))
        count = 1 + sum(number < most for number in _NUMBERS[:-1])
        overlaps = torch.cat(parts, dim=2)[:, :count]
        recalls = (overlaps[..., None] >= torch.arange(10, 20) / 20).float().mean(dim=2)
        columns: dict[str, list[Any]] = {
            "name": _NUMBERS[:count],
            "recall": recalls[0, :, 0].tolist(),
            "average_recall": recalls[0].mean(dim=1).tolist(),
            "baseline_recall": recalls[1, :, 0].tolist(),
        }
        scores, trivial = [
            {"recall": float(own[-1, 0]), "average_recall": float(own[-1].mean())}
            for own in recalls
        ]
        return Report(
            f"of {overlaps.shape[2]} objects, at an IoU of 0.5 and averaged over 0.5 to 0.95, by "
            "the number of proposals for each photo, and by all",
            scores,
            "as many random boxes",
            trivial,
            rows_of(columns),
        )

    def predict(self, model: Any, photo: Path, prompts: Prompts) -> Prediction:
        picture = read_photo(photo)
        found = self._records(model.predict([picture])[0], 0)
        records = [{key: record[key] for key in ("bbox", "score")} for record in found]
        return Prediction(drawing.objects_on(picture, records[:_DRAWN]), records)
