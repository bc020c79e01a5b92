"""Running a model on photos, and writing what it finds."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from pyops.data.coco import CocoFile, Entry, Record, boxes_of, read_json, reading
from pyops.data.folders import listed_under
from pyops.data.source import require_size
from pyops.models import Model
from pyops.tasks.base import Prompts, Task


def places(photos: Sequence[Path]) -> dict[Path, Path]:
    """Each photo's place among the results. Their own folders and endings keep them apart."""
    whole = [Path(os.path.abspath(photo)) for photo in photos]
    root = os.path.commonpath([path.parent for path in whole])
    return {photo: path.relative_to(root) for photo, path in zip(photos, whole, strict=True)}


class Writer:
    """`boxes` and `ids` are COCO files that list the photos. The first also gives their boxes."""

    def __init__(
        self,
        model: Model,
        task: Task,
        prompts: Prompts,
        boxes: Path | None,
        ids: Path | None,
        folder: Path,
    ) -> None:
        self.model, self.task, self.prompts, self.folder = model, task, prompts, folder
        self.file, self.has_boxes = CocoFile.read(boxes) if boxes else None, bool(boxes)
        if ids:
            with reading(ids, "the file"):
                listing = {"images": read_json(ids)["images"], "annotations": [], "categories": []}
            self.file = CocoFile.of(listing, ids)
        self.entries = {entry.name: entry for entry in self.file.entries} if self.file else {}

    def _boxes(self, entry: Entry) -> Tensor:
        wanted = self.task.box_category()
        own = [a for a in entry.annotations if wanted is None or a["category_id"] == wanted]
        return boxes_of([annotation for annotation in own if not annotation.get("iscrowd")])

    @torch.inference_mode()
    def write(self, photo: Path, place: Path) -> list[Record]:
        """Saves the overlay and maps as `place` with more endings, and returns the records."""
        prompts, common = self.prompts, dict[str, Any](file_name=str(photo))
        if self.file:
            entry = listed_under(self.entries, photo, self.file.path)
            require_size(photo, entry.size, self.file.path)
            common["image_id"] = entry.id
            if self.has_boxes:
                with reading(self.file.path, f"an annotation of {entry.name}"):
                    prompts = dataclasses.replace(prompts, boxes=self._boxes(entry))
        prediction = self.task.predict(self.model, photo, prompts)
        overlay = (prediction.overlay * 255).round().byte().permute(1, 2, 0)
        _save(overlay, f"{self.folder / place}.overlay.jpg", quality=92)
        for ending, values in prediction.maps.items():
            common["map"] = f"{self.folder / self.task.maps_folder / place}.{ending}"
            _save(values, common["map"])
        return [common | record for record in prediction.records]

    def files(self, records: list[Record]) -> dict[str, Any]:
        """The content of each JSON file, by name."""
        return {"results.json": records} | self.task.further_files(records, self.folder)


def _save(values: Tensor, path: str, **options: Any) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values.numpy()).save(path, **options)
