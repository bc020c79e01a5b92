"""Label maps: which class each of their values or colours stands for."""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from pyops.io.census import (
    VOID,
    Census,
    Encoding,
    looks_like_instances,
    refuse_soft_edges,
    take_census,
    void_by_default,
)
from pyops.io.classes import Category, ClassTable, Colour, Id, first_few, hex_colour, loose_name
from pyops.io.dataset import Dataset, Image
from pyops.io.images import pack, unpack
from pyops.io.names import ClassName
from pyops.io.source import Source
from pyops.io.summary import ClassCount, LeftOut, Summary

#: More values than this are a photo's, a depth map's or objects' numbers, and no classes.
MAX_CLASSES = 2000
#: The class of the pixels that are in no outline. A category's id can be 0.
BACKGROUND = Category(-1, "background")
# In a list of names, these stand for an ignored value and not for the next class.
_VOID_NAMES = ("background", "bg", "void", "unlabeled", "unlabelled", "ignore", "ignored", "none")


@dataclass(frozen=True)
class MapClasses:
    """A model's classes, and the labels that were left out when it was trained."""

    table: ClassTable
    ignored: Sequence[Category] = ()

    @property
    def all_labels(self) -> list[Category]:
        return [*self.table.classes, *self.ignored]

    @property
    def are_from_outlines(self) -> bool:
        """Then their ids are categories', and say nothing about the values of maps."""
        return any(own.id == BACKGROUND.id for own in self.all_labels)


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


def _is_by_colour(censuses: Sequence[Census], known: Collection[Category]) -> bool:
    """Whether colours must be read, because greys and indices do not mean one thing in all maps.

    `known` are the classes of a colour table or of a model.
    """
    palette: dict[int, Colour] = {}
    for census in censuses:
        if census.is_colour or any(
            palette.setdefault(v, c) != c for v, c in census.colours.items()
        ):
            return True
    # A colour map is stored as grey if it has only black, white and grey.
    greys = {value for census in censuses if not census.colours for value in census.pixels}
    colours = {own.colour for own in known} | set(palette.values())
    if not all((grey, grey, grey) in colours for grey in greys):
        return False
    numbered = {own.id: own.colour for own in known} | palette
    return any(numbered.get(grey) != (grey, grey, grey) for grey in greys)


def _refuse_numbers_among_colours(censuses: Sequence[Census], known: Collection[Category]) -> None:
    """A grey map among colour maps may have only black, white and greys that the others have."""
    colours = {own.colour for own in known} | {c for own in censuses for c in own.colours.values()}
    colours |= {(0, 0, 0), (255, 255, 255)}
    for census in censuses:
        if not census.colours and any((v, v, v) not in colours for v in census.pixels):
            other = next(own.path for own in censuses if own.colours)
            raise ValueError(
                f"{other} is in colour, and {census.path} has plain numbers. Save all the maps in "
                "one form, or give --class-names a table that has every colour"
            )


class _Found:
    """The numbers that a set of maps has, each as a category that has no name yet."""

    def __init__(self, censuses: Sequence[Census], by_colour: bool) -> None:
        self.categories: dict[int, Category] = {}
        #: The first map that has each number.
        self.examples: dict[int, Path] = {}
        #: For each map, the pixels of each number.
        self.pixels: list[collections.Counter[int]] = []
        for census in censuses:
            self.pixels.append(collections.Counter())
            for value, count in census.pixels.items():
                number, category = value, Category(value, None, census.colours.get(value))
                if by_colour:
                    number = pack(category.colour or (value, value, value))
                    category = Category(hex_colour(unpack(number)), None, unpack(number))
                self.pixels[-1][number] += count
                self.examples.setdefault(number, census.path)
                if category.colour or number not in self.categories:
                    self.categories[number] = category
        self.categories = dict(sorted(self.categories.items()))
        if len(self.categories) > MAX_CLASSES:
            fullest = max(censuses, key=lambda census: len(census.pixels))
            raise ValueError(
                f"the maps have {len(self.categories)} values, {len(fullest.pixels)} of them in "
                f"{fullest.path}, and at most {MAX_CLASSES} can be classes"
            )

    def stored_as(self, number: int) -> str:
        category = self.categories[number]
        colour = hex_colour(category.colour) if category.colour else ""
        return colour if category.id == colour else f"{category.id} {colour}".strip()

    def refusal(self, number: int, cause: str) -> ValueError:
        kind = "label" if isinstance(self.categories[number].id, int) else "colour"
        return ValueError(
            f"{self.examples[number]} has the {kind} {self.stored_as(number)}, {cause}"
        )


def is_ignored(category: Category, ignored: Collection[int | str]) -> bool:
    spellings = {str(category.id), loose_name(category.label)}
    if category.colour:
        spellings.add(hex_colour(category.colour))
    return any(loose_name(str(label)) in spellings for label in ignored)


def require_known_names(ignored: Collection[int | str], known: Collection[Category]) -> None:
    for label in ignored:
        is_name = isinstance(label, str) and not label.startswith("#")
        if is_name and not any(is_ignored(own, [label]) for own in known):
            raise ValueError(f"--ignore-label {label} is not the name of a class")


def _listed_categories(names: Sequence[ClassName]) -> list[Category]:
    return [
        Category(row if own.value is None else own.value, own.name, own.colour)
        for row, own in enumerate(names)
    ]


def _numbered_names(
    names: Sequence[str], found: _Found, ignored: Collection[int | str], model: MapClasses | None
) -> list[Category]:
    """Names in a plain list are for the values that are not ignored, in rising order."""
    if not all(isinstance(own.id, int) for own in found.categories.values()):
        raise found.refusal(
            max(found.categories),
            "and a list of names does not say which colour is which. Give --class-names a file "
            "with a name and a colour on each line",
        )
    values = [value for value, own in found.categories.items() if not is_ignored(own, ignored)]
    known = model.table.classes if model and not model.are_from_outlines else []
    if [own.name for own in known] == list(names) and {own.id for own in known} >= set(values):
        return [Category(own.id, own.name) for own in known]
    names = [n for v, n in enumerate(names) if not (v in ignored and loose_name(n) in _VOID_NAMES)]
    if len(names) > len(values):  # Some classes are in none of the maps.
        free = (value for value in itertools.count() if value not in ignored)
        if set(values) <= set(in_a_row := list(itertools.islice(free, len(names)))):
            values = in_a_row
    if len(names) != len(values):
        raise ValueError(
            f"{len(names)} classes are named, and {found.examples[max(found.examples)]} and the "
            f"other maps have {len(values)}: {first_few(values, 40)}. Give --ignore-label for a "
            "value that is no class"
        )
    return [Category(value, name) for value, name in zip(values, names, strict=True)]


def _named(found: _Found, listed: list[Category], by_value: bool) -> dict[int, Category]:
    """The listed category of each number that has one.

    Colours decide. With `by_value`, values do if the list lacks one of the maps' colours.
    """
    colours = {own.colour for own in listed}
    has_all = all(own.colour in colours for v, own in found.categories.items() if v != VOID)
    table = ClassTable(
        [Category(own.id, None, own.colour if has_all or not by_value else None) for own in listed]
    )
    places = table.match(found.categories.values())
    return {
        number: dataclasses.replace(listed[places[own.id]], colour=own.colour)
        for number, own in found.categories.items()
        if own.id in places
    }


def _is_table(names: Sequence[ClassName]) -> bool:
    """Whether they come with values or colours, or are a plain list."""
    return bool(names) and (names[0].value is not None or names[0].colour is not None)


def _ignored_labels(
    given: Sequence[int | str] | None,
    censuses: Sequence[Census],
    names: Sequence[ClassName],
    model: MapClasses | None,
) -> list[int | str]:
    """For maps that are read by value."""
    if _is_table(names) or (given is not None and not given):
        return list(given or ())
    if model and names and not model.are_from_outlines:
        # A plain list of names passes over the values that it passed over in training.
        return [*(given or ()), *[own.id for own in model.ignored if own.label == str(own.id)]]
    if model:
        return list(given or ())
    return list(given or void_by_default(censuses, len(names)))


def _identify(
    found: _Found, listed: list[Category], ignored: list[int | str], by_value: bool
) -> tuple[dict[int, Category], dict[int, str]]:
    """Each number's category, named if any are `listed`, and the reason for each left out."""
    named = _named(found, listed, by_value) if listed else found.categories
    categories = found.categories | named
    reasons = {number: "ignored" for number, own in categories.items() if is_ignored(own, ignored)}
    if unnamed := categories.keys() - named.keys() - reasons.keys():
        cause = "which --class-names lacks. Add it there, or give --ignore-label"
        raise found.refusal(min(unnamed), cause)
    return categories, reasons


def _new_classes(
    found: _Found, listed: list[Category], categories: dict[int, Category], ignored: list[int | str]
) -> MapClasses:
    """Labels that share a name are one class."""
    present = {own.id: own for own in categories.values()}
    classes, left_out = dict[str, Category](), []
    for category in [present.pop(own.id, own) for own in listed] + list(present.values()):
        if is_ignored(category, ignored):
            left_out.append(category)
        else:
            classes.setdefault(category.label, category)
    if len(classes) < 2:
        raise ValueError(
            f"{min(found.examples.values())} and the other maps have only {list(classes)}, and two "
            "classes are needed"
        )
    known = {own.id for own in left_out}
    left_out += [Category(v) for v in ignored if isinstance(v, int) and v not in known]
    return MapClasses(ClassTable(list(classes.values())), left_out)


def _summary(
    dataset: Dataset,
    found: _Found,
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
    if names and (_is_table(names) or listed != trained):
        return names, ignored
    return [], ignored and [
        v for v in ignored if not any(is_ignored(c, [v]) for c in model.ignored)
    ]


def read_label_maps(dataset: Dataset, source: Source, model: MapClasses | None = None) -> LabelMaps:
    """Reads every map, and matches its labels to the `model`'s classes, or makes new classes."""
    encoding, censuses = _take_censuses(dataset, source, model)
    names, given = source.names(), source.ignore_label
    if model and _has_colours_of(model, censuses):
        names, given = _without_training_options(names, given, model)
    listed = _listed_categories(names) if _is_table(names) else []
    known = model.all_labels if model and not names else listed
    encoding = dataclasses.replace(encoding, by_colour=_is_by_colour(censuses, known))
    if encoding.by_colour:
        _refuse_numbers_among_colours(censuses, known)
    found = _Found(censuses, encoding.by_colour)
    if len(found.categories) > len(names or known) + 1:
        refuse_soft_edges(censuses)

    ignored = list(given or ())
    by_value = not encoding.by_colour and not (listed and names[0].value is None)
    if not encoding.by_colour:
        ignored = _ignored_labels(given, censuses, names, model)
    if listed and given is None:
        unlisted = found.categories.keys() - _named(found, listed, by_value).keys()
        ignored = [VOID] if VOID in unlisted and not encoding.by_colour else []
    elif names and not listed:
        listed = _numbered_names([own.name for own in names], found, ignored, model)
    elif not names and model and encoding.threshold is not None and len(model.table.classes) == 2:
        background, foreground = model.table.classes
        listed = [Category(0, background.name), Category(255, foreground.name)]
    elif not names and model and model.are_from_outlines:
        raise ValueError(
            f"{dataset.path} has maps that do not name their classes, and the model knows its own "
            f"by name alone: {first_few(own.label for own in model.table.classes)}. Give "
            "--class-names, in the order of the maps' values"
        )

    categories, reasons = _identify(found, listed, ignored, by_value)
    model = model or _new_classes(found, listed, categories, ignored)
    require_known_names(ignored, [*listed, *model.all_labels])
    places = _places(found, categories, model, ignored, reasons)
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


def _places(
    found: _Found,
    categories: dict[int, Category],
    model: MapClasses,
    ignored: list[int | str],
    reasons: dict[int, str],
) -> dict[int, int]:
    """Each number's place among the model's classes. Adds to `reasons` those that have none."""
    count, ignored_names = len(model.table.classes), [v for v in ignored if isinstance(v, str)]
    with_ignored = ClassTable(model.all_labels)
    matched = with_ignored.match(own for n, own in categories.items() if n not in reasons)
    places = {}
    for number, category in categories.items():
        place = matched.get(category.id)
        if number not in reasons and place is None:
            if not category.name:
                raise found.refusal(
                    number,
                    f"and the model was trained on {_describe(model.table)}. Say what the maps' "
                    "labels are with --class-names, or give --ignore-label",
                )
            reasons[number] = "the model has no such class"
        elif place is not None and is_ignored(model.all_labels[place], ignored_names):
            reasons.setdefault(number, "ignored")
        elif place is not None and place >= count:
            reasons.setdefault(number, "ignored in training")
        places[number] = -1 if number in reasons or place is None else place
    if max(places.values()) < 0:
        raise found.refusal(max(places), f"and no map has any of {_describe(model.table)}")
    return places


def _describe(table: ClassTable) -> str:
    def described(own: Category) -> str:
        keys: list[Id] = [own.label, own.id, *([hex_colour(own.colour)] if own.colour else [])]
        return " ".join(dict.fromkeys(map(str, keys)))

    return first_few(map(described, table.classes), 40)
