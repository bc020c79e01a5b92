"""Objects' boxes and categories, each with a mask."""

from dataclasses import dataclass

import torch

import pyops
from pyops.data.coco import Record
from pyops.data.crops import View
from pyops.data.scenes import Scene
from pyops.models.base import Detections, Example
from pyops.tasks.detection import Detection


@dataclass(frozen=True)
class Instances(Detection):
    iou_types = "bbox", "segm"

    def _further_targets(self, scene: Scene, objects: list[Record], view: View) -> Example:
        masks = [view.map(mask, False) for mask in scene.masks(objects)]
        return {"masks": torch.stack(masks) if masks else torch.zeros(0, *view.size).bool()}

    def _guess(self, size: tuple[int, int]) -> Detections:
        guess = super()._guess(size)
        full = torch.ones(len(guess["boxes"]), 8, 8)
        masks = pyops.paste_masks_rle(full, guess["boxes"], size, convention="detectron2")
        return guess | {"masks": masks}
