"""Label maps and COCO outlines as a segmenter's classes."""

import collections
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from pyops.data import classes
from pyops.data.images import read_photo
from pyops.data.labels import Labelled, labelled_photos
from pyops.models.common import crops
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.model import IGNORED, Example
from pyops.models.common.progress import track
from pyops.models.common.task import first_few

# A photo is scaled down to the training photos' longest side, and to at most this many crops.
_MAX_CROPS = 4
_LAYOUT_SIDE = 24


@dataclass(frozen=True)
class Sample:
    photo: Path
    stored: Labelled
    data: "SegmentationData"

    def read(self) -> tuple[Tensor, Tensor | None]:
        """Each pixel's class or IGNORED, and its instance if the labels have instances."""
        labels, instances = self.stored.read()
        values = torch.tensor(self.data.values)
        indices = torch.bucketize(labels.contiguous(), values).clamp(max=len(values) - 1)
        counted = ~torch.isin(labels, torch.tensor(self.data.ignored, dtype=torch.int64))
        if (unknown := labels[counted & (values[indices] != labels)]).numel():
            raise ValueError(
                f"{self.stored.labels} has the label {int(unknown[0])}, and the model was trained "
                f"on {self.data.values[:40]}, ignoring {self.data.ignored}"
            )
        return indices.where(counted, IGNORED), instances


@dataclass(frozen=True)
class SegmentationData:
    crop: int
    #: For each class: its label in the files, in rising order, its name and its number of pixels.
    values: list[int]
    names: list[str]
    pixels: list[int]
    ignored: list[int]
    longest_side: int
    #: The commonest class at each place in a photo.
    layout: list[list[int]]

    @classmethod
    def survey(cls, dataset: DatasetOptions, crop: int) -> Self:
        stored, coco_names = labelled_photos(dataset.source)
        if coco_names and dataset.class_names:
            raise ValueError(f"{dataset.labels} names its classes, so leave out --class-names")
        values_by_file: dict[Path, set[int]] = {}
        pixels, thumbnails, longest = collections.Counter[int](), [], 0
        for item in track(stored):
            labels = item.read()[0]
            present, counts = [part.tolist() for part in labels.unique(return_counts=True)]
            values_by_file[item.labels] = set(coco_names or present)
            pixels.update(dict(zip(present, counts, strict=True)))
            thumbnails.append(crops.cut_map(labels, crops.whole_box(labels)[0], _LAYOUT_SIDE, 0))
            longest = max(longest, *labels.shape)
        if not coco_names:
            classes.require_one_palette(values_by_file)
        ignored = (dataset.ignore_label or []) if coco_names else dataset.ignore_label
        values, names, ignored = classes.choose(values_by_file, ignored, dataset.class_names)
        names = [coco_names[value] for value in values] if coco_names else names
        stacked = torch.stack(thumbnails)
        layout = torch.stack([(stacked == value).sum(dim=0) for value in values]).argmax(dim=0)
        longest, counts = min(longest, _MAX_CROPS * crop), [pixels[value] for value in values]
        return cls(crop, values, names, counts, ignored, longest, layout.tolist())

    def describe(self) -> str:
        names = first_few(self.names)
        return f"{len(self.names)} classes ({names}); ignoring {self.ignored or 'nothing'}"

    def model_options(self) -> dict[str, Any]:
        return {"num_classes": len(self.values)}

    def output_names(self) -> list[str]:
        return self.names

    def samples(self, dataset: DatasetOptions) -> list[Sample]:
        data = replace(self, ignored=sorted({*self.ignored, *(dataset.ignore_label or ())}))
        return [Sample(item.photo, item, data) for item in labelled_photos(dataset.source)[0]]

    def scale(self, photo: Tensor) -> float:
        return min(self.longest_side / max(photo.shape[1:]), 1)

    def example(self, sample: Sample, rng: random.Random) -> Example:
        photo, (labels, instances) = read_photo(sample.photo), sample.read()
        side = min(self.crop / self.scale(photo), max(labels.shape)) * rng.uniform(0.75, 1.25)
        box = crops.random_box(labels.shape, side, side, rng)
        labels = crops.cut_map(labels, box, self.crop, IGNORED)
        example = {
            "photo": crops.jitter_colours(crops.cut_photo(photo, box[None], self.crop)[0], rng),
            "labels": labels,
            "objects": labels if instances is None else crops.cut_map(instances, box, self.crop, 0),
        }
        return crops.random_flip(example, rng)
