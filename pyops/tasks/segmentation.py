"""A class for each pixel."""

import collections
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

import pyops
from pyops.data import classes, crops
from pyops.data.images import read_photo
from pyops.data.labels import Labelled, labelled_photos
from pyops.data.source import Source
from pyops.metrics import MeanIoU, Scores
from pyops.models.base import IGNORED, STRIDE, Example, Segmenter
from pyops.tasks import drawing
from pyops.tasks.base import (
    Hints,
    Prediction,
    Prompts,
    Report,
    Task,
    Track,
    device_of,
    first_few,
    rows_of,
)

# A photo is scaled down to the training photos' longest side, and to at most this many crops.
_MOST_CROPS = 4
_LAYOUT_SIDE = 24


def _whole(values: Tensor, side: int) -> Tensor:
    return crops.cut_map(values, torch.tensor([0, 0, *values.shape[::-1]]), side, 0)


def _summary(scores: Scores) -> dict[str, float]:
    return {
        name: float(getattr(scores, name)) for name in ("mean_iou", "mean_dice", "pixel_accuracy")
    }


@dataclass(frozen=True)
class Segmentation(Task):
    #: Each class's label in the files, rising, and its name and number of pixels.
    values: list[int]
    names: list[str]
    pixels: list[int]
    ignored: list[int]
    longest_side: int
    #: The commonest class at each place in a photo.
    layout: list[list[int]]

    options: ClassVar[tuple[str, ...]] = ("class_names", "ignore_label", "confusion_matrix")
    usual_crop = 256

    @classmethod
    def survey(cls, source: Source, crop: int, hints: Hints, track: Track) -> Self:
        items, known = labelled_photos(source)
        if known and hints.class_names:
            raise ValueError(f"{source.labels} names its classes, so leave out --class-names")
        found: dict[Path, set[int]] = {}
        pixels, thumbnails, longest = collections.Counter[int](), [], 0
        for item in track(items):
            labels = item.read()[0]
            present, counts = [part.tolist() for part in labels.unique(return_counts=True)]
            found[item.labels] = set(known or present)
            pixels.update(dict(zip(present, counts, strict=True)))
            thumbnails.append(_whole(labels, _LAYOUT_SIDE))
            longest = max(longest, *labels.shape)
        if not known:
            classes.require_one_palette(found)
        ignored = (hints.ignored or []) if known else hints.ignored
        values, names, ignored = classes.choose(found, ignored, hints.class_names)
        small = torch.stack(thumbnails)
        votes = torch.stack([(small == value).sum(dim=0) for value in values])
        return cls(
            crop,
            values,
            [known[value] for value in values] if known else names,
            [pixels[value] for value in values],
            ignored,
            min(longest, _MOST_CROPS * crop),
            votes.argmax(dim=0).tolist(),
        )

    def describe(self) -> str:
        names = first_few(self.names)
        return f"{len(self.names)} classes ({names}); ignoring {self.ignored or 'nothing'}"

    def model_options(self) -> dict[str, Any]:
        return {"num_classes": len(self.values)}

    def adapt(self, model: Segmenter) -> None:
        """Weights go with 1 / sqrt(share of the pixels), up to 30 times a common class's."""
        shares = torch.tensor(self.pixels) / max(sum(self.pixels), 1)
        weights = shares.clamp(min=1e-3).rsqrt()
        model.class_weights.copy_(weights / (weights * shares).sum().clamp(min=1))

    def items(self, source: Source) -> Sequence[Labelled]:
        return labelled_photos(source)[0]

    def for_scoring(self, source: Source, hints: Hints, track: Track) -> Self:
        return replace(self, ignored=[*self.ignored, *(hints.ignored or ())])

    def _classes(self, labels: Tensor, path: Path) -> Tensor:
        values = torch.tensor(self.values)
        found = torch.bucketize(labels.contiguous(), values).clamp(max=len(values) - 1)
        counted = ~torch.isin(labels, torch.tensor(self.ignored, dtype=torch.int64))
        if (unknown := labels[counted & (values[found] != labels)]).numel():
            raise ValueError(
                f"{path} has the label {int(unknown[0])}, and the model was trained on "
                f"{self.values[:40]}, ignoring {self.ignored}"
            )
        return found.where(counted, IGNORED)

    def _scale(self, photo: Tensor) -> float:
        return min(self.longest_side / max(photo.shape[1:]), 1)

    def example(self, item: Labelled, chance: random.Random) -> Example:
        photo, (labels, objects) = read_photo(item.photo), item.read()
        side = min(self.crop / self._scale(photo), max(labels.shape)) * chance.uniform(0.75, 1.25)
        box = crops.random_box(labels.shape, side, side, chance)
        inside = crops.cut_map(torch.ones_like(labels, dtype=torch.bool), box, self.crop, False)
        own = crops.cut_map(labels, box, self.crop, 0).where(inside, self.values[0])
        own = self._classes(own, item.labels).where(inside, IGNORED)
        example = {
            "photo": crops.recoloured(crops.cut_photo(photo, box[None], self.crop)[0], chance),
            "labels": own,
            "objects": own if objects is None else crops.cut_map(objects, box, self.crop, 0),
        }
        return crops.perhaps_mirrored(example, chance)

    def _logits(self, model: Segmenter, photo: Tensor) -> Tensor:
        cells = [max(round(side * self._scale(photo) / STRIDE), 1) for side in photo.shape[1:]]
        return model(
            crops.resized(photo, (cells[0] * STRIDE, cells[1] * STRIDE)).to(device_of(model))
        )

    def evaluate(self, model: Segmenter, items: Iterable[Labelled]) -> Report:
        device, count = device_of(model), len(self.values)
        metric, baseline = [MeanIoU(count, IGNORED).to(device) for _ in range(2)]
        layout = torch.eye(count)[torch.tensor([self.layout])].movedim(-1, 1).to(device)
        for item in items:
            target = self._classes(item.read()[0], item.labels)[None].to(device)
            metric.update(self._logits(model, read_photo(item.photo)), target)
            baseline.update(layout, target)
        scores, trivial = metric.scores(), baseline.scores()
        columns: dict[str, list[Any]] = {
            "name": self.names,
            "iou": scores.iou.tolist(),
            "dice": scores.dice.tolist(),
            "baseline_iou": trivial.iou.tolist(),
            "pixels": scores.matrix.sum(dim=1).tolist(),
        }
        return Report(
            "over all pixels, at the labels' size",
            _summary(scores),
            "the commonest class at each place",
            _summary(trivial),
            rows_of(columns),
            scores.matrix.tolist(),
        )

    def predict(self, model: Segmenter, photo: Path, prompts: Prompts) -> Prediction:
        picture, count = read_photo(photo), len(self.values)
        found = pyops.upsample_argmax(self._logits(model, picture), picture.shape[1:])[0].cpu()
        # A file holds no negative value, so COCO's background is 0 and its classes are numbered.
        values = (
            self.values if self.values[0] >= 0 and self.values[-1] < 2**16 else list(range(count))
        )
        return self._prediction(picture, found, self.names, values)

    def _prediction(
        self, picture: Tensor, found: Tensor, names: list[str], values: list[int]
    ) -> Prediction:
        count = len(values)
        columns: dict[str, list[Any]] = {
            "name": names,
            "value": values,
            "colour": (drawing.palette(count) * 255).round().int().tolist(),
            "pixels": found.flatten().bincount(minlength=count).tolist(),
        }
        return Prediction(
            drawing.classes_on(picture, found, count),
            [row for row in rows_of(columns) if row["pixels"]],
            {
                "labels.png": torch.tensor(values)[found].to(
                    torch.uint8 if values[-1] < 256 else torch.uint16
                )
            },
        )
