"""Label maps and outlines as a segmenter's classes."""

import random
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pyops.io.classes import ClassTable, Id, first_few
from pyops.io.dataset import Image
from pyops.io.images import Photo, read_photo
from pyops.io.labels import open_labels
from pyops.io.map_classes import MapClasses
from pyops.io.maps import LabelMaps, read_label_maps
from pyops.io.outlines import Outlines, read_outlines
from pyops.io.summary import Samples
from pyops.models.common import crops
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.model import IGNORED, Example
from pyops.models.common.progress import track

# A photo is scaled down to the training photos' longest side, and to at most this many crops.
_MAX_CROPS = 4
_LAYOUT_SIDE = 24


class Sample(NamedTuple):
    photo: Photo
    image: Image
    labels: LabelMaps | Outlines

    def read(self) -> tuple[Tensor, Tensor | None]:
        """Each pixel's class or IGNORED, and its instance if the labels have instances."""
        return self.labels.read(self.image)


def open_samples(dataset: DatasetOptions, classes: MapClasses | None) -> Samples[Sample]:
    """With a model's `classes`, or else with those that the labels have."""
    opened = open_labels(dataset)
    read = read_label_maps if opened.format == "label maps" else read_outlines
    labels = read(opened, dataset, classes)
    samples = (Sample(image.require_photo(), image, labels) for image in labels.images)
    return Samples(samples, labels.summary)


def _colours(table: ClassTable) -> list[list[int] | None]:
    return [list(entry.colour) if entry.colour else None for entry in table.classes]


@dataclass(frozen=True)
class SegmentationData:
    crop: int
    #: For each class: its label in the training files, its name and its number of pixels.
    values: list[Id]
    names: list[str]
    pixels: list[int]
    #: The labels that were left out.
    ignored: list[Id]
    longest_side: int
    #: The commonest class at each place in a photo.
    layout: list[list[int]]
    #: Of each class, in maps that have colours. Earlier runs have none of these three lists.
    colours: list[list[int] | None] = field(default_factory=list)
    ignored_names: list[str] = field(default_factory=list)
    ignored_colours: list[list[int] | None] = field(default_factory=list)

    @classmethod
    def survey(cls, dataset: DatasetOptions, crop: int) -> Self:
        samples = open_samples(dataset, None)
        table, ignored = samples[0].labels.classes.table, samples[0].labels.classes.ignored
        count, longest = len(table.classes), 0
        # The first row of each is for IGNORED.
        pixels = torch.zeros(1 + count, dtype=torch.int64)
        votes = torch.zeros(1 + count, _LAYOUT_SIDE, _LAYOUT_SIDE, dtype=torch.int64)
        for sample in track(samples):
            rows = sample.read()[0] - IGNORED
            pixels += rows.flatten().bincount(minlength=1 + count)
            thumbnail = crops.cut_map(rows, crops.whole_box(rows)[0], _LAYOUT_SIDE, 0)[None]
            votes.scatter_add_(0, thumbnail, torch.ones_like(thumbnail))
            longest = max(longest, *rows.shape)
        return cls(
            crop,
            [entry.id for entry in table.classes],
            [entry.label for entry in table.classes],
            pixels[1:].tolist(),
            [entry.id for entry in ignored],
            min(longest, _MAX_CROPS * crop),
            votes[1:].argmax(dim=0).tolist(),
            _colours(table),
            [entry.label for entry in ignored],
            _colours(ClassTable(ignored)),
        )

    def describe(self) -> str:
        names = first_few(self.names)
        return f"{len(self.names)} classes ({names}); ignoring {self.ignored or 'nothing'}"

    def model_options(self) -> dict[str, Any]:
        return {"num_classes": len(self.values)}

    def output_names(self) -> list[str]:
        return self.names

    def samples(self, dataset: DatasetOptions) -> Samples[Sample]:
        names = self.ignored_names or list(map(str, self.ignored))
        ignored = ClassTable.of(self.ignored, names, self.ignored_colours).classes
        table = ClassTable.of(self.values, self.names, self.colours)
        return open_samples(dataset, MapClasses(table, ignored))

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
