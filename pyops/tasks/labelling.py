"""Which of some texts fits a photo, or each of its boxes."""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torchvision.ops import box_convert

import pyops
from pyops.data.coco import boxes_of, name_of
from pyops.data.images import read_photo
from pyops.data.scenes import Scene
from pyops.data.source import Source
from pyops.tasks import drawing
from pyops.tasks.base import Prediction, Prompts, Report, Task, device_of, rows_of


@dataclass(frozen=True)
class Labelling(Task):
    options = "text", "boxes", "box", "ids"

    @classmethod
    def of(cls, model: Any) -> Self:
        return cls(0)

    def items(self, source: Source) -> Sequence[Scene]:
        return Scene.all_of(source)

    def evaluate(self, model: Any, items: Iterable[Scene]) -> Report:
        found, true, texts = [], [], None
        for scene in items:
            places = {key: place for place, key in enumerate(scene.file.categories)}
            names = list(map(name_of, scene.file.categories.values()))
            texts = model.embed_texts(names) if texts is None else texts
            objects = [own for own in scene.entry.annotations if not own.get("iscrowd")]
            with scene.reading():
                boxes = boxes_of(objects)
            photo = read_photo(scene.photo).to(device_of(model))
            found += model.predict([photo], texts, [boxes])[0].argmax(dim=1).tolist()
            true += [places[own["category_id"]] for own in objects]
        if not true:
            raise ValueError(f"{scene.file.path} has no box on these photos")
        commonest = collections.Counter(true).most_common(1)[0][0]
        matrices = [
            pyops.confusion_matrix(torch.tensor(own), torch.tensor(true), len(names))
            for own in (found, [commonest] * len(true))
        ]
        counts, right = matrices[0].sum(dim=1), [matrix.diagonal() for matrix in matrices]
        scores = [
            {"accuracy": float(own.sum() / len(true)), "mean": float((own / counts).nanmean())}
            for own in right
        ]
        columns: dict[str, list[Any]] = {
            "name": names,
            "accuracy": (right[0] / counts).tolist(),
            "boxes": counts.tolist(),
        }
        return Report(
            "of the true boxes, with the categories' names as texts; mean is over categories",
            scores[0],
            "the commonest category",
            scores[1],
            [row for row in rows_of(columns) if row["boxes"]],
        )

    @classmethod
    def check(cls, prompts: Prompts) -> None:
        if not 2 <= len(prompts.texts) == len(set(prompts.texts)):
            raise ValueError("give --text for each of at least two labels, which must differ")

    def predict(self, model: Any, photo: Path, prompts: Prompts) -> Prediction:
        picture, boxes = read_photo(photo), prompts.boxes
        given = None if boxes is None else [boxes]
        shares = model.predict([picture.to(device_of(model))], prompts.texts, given)[0]
        if boxes is None:
            boxes = torch.tensor([[0.0, 0, picture.shape[2], picture.shape[1]]])
        columns = {
            "bbox": box_convert(boxes, "xyxy", "xywh").tolist(),
            "name": [prompts.texts[place] for place in shares.argmax(dim=1).tolist()],
            "score": shares.amax(dim=1).tolist(),
            "scores": [dict(zip(prompts.texts, own, strict=True)) for own in shares.tolist()],
        }
        records = rows_of(columns)
        return Prediction(drawing.objects_on(picture, records), records)
