"""COCO's panoptic format: a JSON file, and a folder of its name with a PNG for each image."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyops.data.coco import CocoFile, Record, read_json, reading
from pyops.data.images import read_photo


@dataclass(frozen=True)
class PanopticFile:
    path: Path
    #: By image id.
    annotations: dict[Any, Record]
    categories: list[Record]

    @classmethod
    def read(cls, path: Path) -> "PanopticFile":
        content = read_json(path)
        with reading(path, "the file"):
            annotations = {own["image_id"]: own for own in content["annotations"]}
            return cls(path, annotations, content.get("categories", []))

    def image(self, image_id: Any) -> tuple[Tensor, list[Record]]:
        """Each pixel's segment id, and the segments."""
        if image_id not in self.annotations:
            raise ValueError(f"{self.path} has nothing for the image {image_id!r}")
        with reading(self.path, f"the image {image_id!r}"):
            own = self.annotations[image_id]
            path = self.path.with_suffix("") / own["file_name"]
            segments = [
                s | {key: s[key] for key in ("id", "category_id")} for s in own["segments_info"]
            ]
        return read_ids(path), segments


def read_ids(path: Path) -> Tensor:
    red, green, blue = (read_photo(path) * 255).round().long()
    return red + 256 * green + 256**2 * blue


def as_colours(ids: Tensor) -> Tensor:
    """[H, W, 3], as a PNG holds segment ids."""
    return torch.stack([ids, ids >> 8, ids >> 16], dim=2).byte()


def read_as_objects(path: Path) -> CocoFile:
    """With an annotation for each segment, whose "map" is the PNG that it is in."""
    content = read_json(path)
    with reading(path, "the file"):
        segments = [
            own | {"image_id": image["image_id"], "map": path.with_suffix("") / image["file_name"]}
            for image in content["annotations"]
            for own in image["segments_info"]
        ]
    return CocoFile.of(content | {"annotations": segments}, path)
