"""Objects' outlines as each pixel's class."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from pyops.io import checks, rle
from pyops.io.classes import Category, ClassTable, Id, first_few
from pyops.io.dataset import Dataset, Image
from pyops.io.map_classes import BACKGROUND, MapClasses, is_ignored, require_known_names
from pyops.io.selection import named_categories, summarise, with_crowds_settled, without_categories
from pyops.io.source import Source
from pyops.io.summary import Summary


@dataclass(frozen=True)
class Outlines:
    images: list[Image]
    classes: MapClasses
    #: The place in the table of each category that is not left out, and of the background.
    places: dict[Id, int]
    summary: Summary

    def read(self, image: Image) -> tuple[Tensor, Tensor]:
        """[H, W]: each pixel's place in the table or -1, and its object, counted from 1."""
        assert image.size is not None
        masks = [rle.compressed(own.segmentation, image.size) for own in image.annotations]
        areas = [rle.area(mask, image.size) for mask in masks]
        objects = torch.zeros(image.size, dtype=torch.int64)
        # The smaller is in front, as a tie is in front of its wearer.
        for index in sorted(range(len(masks)), key=lambda index: (areas[index], index))[::-1]:
            objects[rle.decode(masks[index], image.size)] = index + 1
        ids = [BACKGROUND.id, *[own.category_id for own in image.annotations]]
        return torch.tensor([self.places.get(key, -1) for key in ids])[objects], objects


def _new_classes(dataset: Dataset, source: Source) -> MapClasses:
    if len(named_categories(dataset, source.names())) < len(dataset.categories):
        raise ValueError(f"{dataset.path} names its classes, so leave out --class-names")
    categories, ignored = [BACKGROUND, *dataset.categories.values()], source.ignore_label or ()
    classes = [own for own in categories if not is_ignored(own, ignored)]
    if len(classes) < 2:
        raise ValueError(f"{dataset.path} has {len(classes)} classes to learn, and two are needed")
    return MapClasses(ClassTable(classes), [own for own in categories if is_ignored(own, ignored)])


def _match(dataset: Dataset, categories: list[Category], model: MapClasses) -> dict[Id, int]:
    """A model that was trained on maps may have another name for the background, or none."""
    table = model.table
    if not table.has_names:
        if len(table.classes) == 2 and len(dataset.categories) == 1:
            return {BACKGROUND.id: 0, next(iter(dataset.categories)): 1}
        if any(own.name for own in dataset.categories.values()):
            raise ValueError(
                f"{dataset.path} names its classes, and the model was trained on maps that did "
                "not. Score it on maps, or train it with --class-names"
            )
    places = table.match(categories)
    if places.keys() <= {BACKGROUND.id}:
        names = first_few(own.label for own in table.classes)
        raise ValueError(f"{dataset.path} has none of the model's classes, {names}")
    only_first_is_left = set(places.values()) == set(range(1, len(table.classes)))
    if only_first_is_left and BACKGROUND in categories and not model.ignored:
        places.setdefault(BACKGROUND.id, 0)
    return places


def read_outlines(dataset: Dataset, source: Source, model: MapClasses | None = None) -> Outlines:
    """Checks every outline, and matches categories to the `model`'s classes or makes new ones."""
    if source.mask_threshold is not None:
        raise ValueError(f"--mask-threshold is for maps, and {dataset.path} has outlines")
    if BACKGROUND.id in dataset.categories:
        raise ValueError(f"{dataset.path} has a category with the id -1. Give it another id")
    dataset = checks.checked(with_crowds_settled(dataset, "objects"), ["segmentation"])
    model = model or _new_classes(dataset, source)
    categories = [BACKGROUND, *dataset.categories.values()]
    # An id that training left out stands for that class, whatever its id is here.
    names = {own.id: own.label for own in model.ignored}
    ignored = [names.get(label, label) for label in source.ignore_label or ()]
    require_known_names(ignored, [*categories, *model.all_labels])
    reasons = {own.id: "ignored" for own in categories if is_ignored(own, ignored)}
    places = _match(dataset, [own for own in categories if own.id not in reasons], model)
    for key in dataset.categories.keys() - places.keys():
        reasons.setdefault(key, "the model has no such class")

    classes, background = list(model.table.classes), places.get(BACKGROUND.id)
    note = "Pixels in no outline are left out"
    if background is not None:
        note = f"Pixels in no outline are {classes[background].label!r}"
        classes[background] = dataclasses.replace(
            BACKGROUND, name=""
        )  # It has no objects to count.
    used = dataclasses.replace(without_categories(dataset, reasons), notes=[*dataset.notes, note])
    return Outlines(dataset.images, model, places, summarise(used, ClassTable(classes), places))
