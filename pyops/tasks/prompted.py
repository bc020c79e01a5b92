"""The mask of whatever the user points at, or else of each object that a detector finds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torchvision.ops import box_convert

import pyops
from pyops.data.crops import boxes_round
from pyops.data.images import read_photo, read_values
from pyops.data.source import require_size
from pyops.tasks import drawing
from pyops.tasks.base import Prediction, Prompts, device_of, rows_of
from pyops.tasks.instances import Instances


@dataclass(frozen=True)
class Prompted(Instances):
    options = "min_score", "ids", "boxes", "box", "point", "negative_point", "mask"

    def predict(self, model: Any, photo: Path, prompts: Prompts) -> Prediction:
        if prompts.boxes is None and prompts.points is None and prompts.mask is None:
            model.min_score = max(model.min_score, prompts.min_score)  # No mask is made in vain.
            return super().predict(model, photo, prompts)
        picture, given = read_photo(photo), dict[str, Any](boxes=prompts.boxes)
        if prompts.points is not None:
            given |= {"points": prompts.points[None, :, :2], "positive": prompts.points[None, :, 2]}
        if prompts.mask is not None:
            earlier = read_values(prompts.mask) > 0
            require_size(photo, (earlier.shape[0], earlier.shape[1]), prompts.mask)
            given["masks"] = earlier[None]
        found = model.segment(model.embed(picture.to(device_of(model))), **given)
        columns = {
            "bbox": box_convert(boxes_round(found.masks), "xyxy", "xywh").tolist(),
            "score": found.scores.tolist(),
            "segmentation": [
                rle | {"counts": rle["counts"].decode()} for rle in pyops.encode_rle(found.masks)
            ],
        }
        records = rows_of(columns)
        union = found.masks.any(dim=0).cpu().to(torch.uint8) * 255
        return Prediction(drawing.objects_on(picture, records), records, {"mask.png": union})
