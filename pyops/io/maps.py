"""Reading a folder of label maps as a model's classes."""

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyops.io.census import (
    VOID,
    Census,
    Encoding,
    looks_like_instances,
    refuse_soft_edges,
    take_census,
)
from pyops.io.classes import Category, ClassTable, Id, first_few
from pyops.io.dataset import Dataset, Image
from pyops.io.map_classes import (
    MapClasses,
    identify,
    ignored_labels,
    is_ignored,
    is_table,
    listed_categories,
    match_to_model,
    name_values,
    new_classes,
    number_names,
    require_known_names,
)
from pyops.io.map_values import MAX_CLASSES, MapValues, is_by_colour, refuse_numbers_among_colours
from pyops.io.names import ClassName
from pyops.io.source import Source
from pyops.io.summary import ClassCount, LeftOut, Summary


@dataclass(frozen=True)
class LabelMaps:
    images: list[Image]
    classes: MapClasses
    encoding: Encoding
    #: For each number that the maps have: its class's place in the table, or -1.
    places: dict[int, int]
    summary: Summary

    def read(self, image: Image) -> tuple[Tensor, None]:
        """[H, W]: each pixel's place in the table, or -1 if it is left out. No objects."""
        assert image.label_file is not None
        numbers = self.encoding.read(image.label_file).contiguous()
        known, places = torch.tensor(sorted(self.places.items())).T.contiguous()
        indices = torch.bucketize(numbers, known).clamp(max=len(known) - 1)
        if (known[indices] != numbers).any():
            raise ValueError(f"{image.label_file} has changed since the labels were opened")
        return places[indices], None


def _summary(
    dataset: Dataset,
    found: MapValues,
    table: ClassTable,
    places: dict[int, int],
    left_out: list[LeftOut],
) -> Summary:
    pixels, photos = collections.Counter[int](), collections.Counter[int]()
    for counts in found.pixels:
        photos.update({places[number] for number in counts})
        for number, count in counts.items():
            pixels[places[number]] += count
    stored = collections.defaultdict(list)
    for number, place in places.items():
        stored[place].append(found.stored_as(number))
    classes = [
        ClassCount(own.label, first_few(stored[place], 3), pixels[place], photos[place])
        for place, own in enumerate(table.classes)
    ]
    notes = list(dataset.notes)
    if not table.has_names and looks_like_instances(found.pixels):
        notes.append(
            "Each map counts from 1 with no gaps, as maps that number instances do. If they are "
            "such maps, train mask_rcnn on them, or give --mask-threshold 1 for one class"
        )
    left_out = [*dataset.left_out, *left_out]
    return Summary(
        str(dataset.path), "label maps", len(found.pixels), "pixels", classes, left_out, notes
    )


def _take_censuses(
    dataset: Dataset, source: Source, model: MapClasses | None
) -> tuple[Encoding, list[Census]]:
    encoding = Encoding(source.exif != "ignore", source.mask_threshold)
    files = [image.label_file for image in dataset.images if image.label_file]
    censuses = [take_census(path, encoding, MAX_CLASSES) for path in files]
    # An optimiser stores a mask of 0 and 255 with one bit for each pixel.
    values: set[Id] = {v for own in censuses if not own.is_bilevel for v in own.pixels}
    values |= {own.id for own in model.table.classes} if model else set()
    if any(own.is_bilevel for own in censuses) and 255 in values and 1 not in values:
        encoding = dataclasses.replace(encoding, white=255)
        censuses = [take_census(path, encoding, MAX_CLASSES) for path in files]
    return encoding, censuses


def _has_colours_of(model: MapClasses, censuses: Sequence[Census]) -> bool:
    colours = {colour for census in censuses for colour in census.colours.values()}
    return bool(colours) and colours <= {own.colour for own in model.all_labels}


def _without_training_options(
    names: list[ClassName], ignored: Sequence[int | str] | None, model: MapClasses
) -> tuple[list[ClassName], Sequence[int | str] | None]:
    """Training's names and values were for its palette. The model knows them by their colours."""
    trained = [own.name for own in model.table.classes]
    listed = [name for name in dict.fromkeys(own.name for own in names) if name in trained]
    if names and (is_table(names) or listed != trained):
        return names, ignored
    if ignored:
        ignored = [v for v in ignored if not any(is_ignored(own, [v]) for own in model.ignored)]
    return [], ignored


def read_label_maps(dataset: Dataset, source: Source, model: MapClasses | None = None) -> LabelMaps:
    """Reads every map, and matches its labels to the `model`'s classes, or makes new classes."""
    encoding, censuses = _take_censuses(dataset, source, model)
    names, given = source.names(), source.ignore_label
    if model and _has_colours_of(model, censuses):
        names, given = _without_training_options(names, given, model)
    listed = listed_categories(names) if is_table(names) else []
    known = model.all_labels if model and not names else listed
    encoding = dataclasses.replace(encoding, by_colour=is_by_colour(censuses, known))
    if encoding.by_colour:
        refuse_numbers_among_colours(censuses, known)
    found = MapValues(censuses, encoding.by_colour)
    if len(found.categories) > len(names or known) + 1:
        refuse_soft_edges(censuses)

    ignored = list(given or ())
    by_value = not encoding.by_colour and not (listed and names[0].value is None)
    if not encoding.by_colour:
        ignored = ignored_labels(given, censuses, names, model)
    if listed and given is None:
        unlisted = found.categories.keys() - name_values(found, listed, by_value).keys()
        ignored = [VOID] if VOID in unlisted and not encoding.by_colour else []
    elif names and not listed:
        listed = number_names([own.name for own in names], found, ignored, model)
    elif not names and model and encoding.threshold is not None and len(model.table.classes) == 2:
        background, foreground = model.table.classes
        listed = [Category(0, background.name), Category(255, foreground.name)]
    elif not names and model and model.are_from_outlines:
        raise ValueError(
            f"{dataset.path} has maps that do not name their classes, and the model knows its own "
            f"by name alone: {first_few(own.label for own in model.table.classes)}. Give "
            "--class-names, in the order of the maps' values"
        )

    categories, reasons = identify(found, listed, ignored, by_value)
    model = model or new_classes(found, listed, categories, ignored)
    require_known_names(ignored, [*listed, *model.all_labels])
    places = match_to_model(found, categories, model, ignored, reasons)
    totals = sum(found.pixels, collections.Counter[int]())
    left_out = [
        LeftOut(categories[n].label, totals[n], "pixels", why) for n, why in reasons.items()
    ]
    return LabelMaps(
        dataset.images,
        model,
        encoding,
        places,
        _summary(dataset, found, model.table, places, left_out),
    )
