"""Which class each value or colour of a set of label maps stands for."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pyops.io.census import (
    VOID,
    Census,
    void_by_default,
)
from pyops.io.classes import Category, ClassTable, Id, first_few, hex_colour, loose_name
from pyops.io.map_values import MapValues
from pyops.io.names import ClassName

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


def is_table(names: Sequence[ClassName]) -> bool:
    """Whether they come with values or colours, or are a plain list."""
    return bool(names) and (names[0].value is not None or names[0].colour is not None)


def listed_categories(names: Sequence[ClassName]) -> list[Category]:
    return [
        Category(row if own.value is None else own.value, own.name, own.colour)
        for row, own in enumerate(names)
    ]


def number_names(
    names: Sequence[str], found: MapValues, ignored: Collection[int | str], model: MapClasses | None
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


def name_values(found: MapValues, listed: list[Category], by_value: bool) -> dict[int, Category]:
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


def ignored_labels(
    given: Sequence[int | str] | None,
    censuses: Sequence[Census],
    names: Sequence[ClassName],
    model: MapClasses | None,
) -> list[int | str]:
    """For maps that are read by value."""
    if is_table(names) or (given is not None and not given):
        return list(given or ())
    if model and names and not model.are_from_outlines:
        # A plain list of names passes over the values that it passed over in training.
        return [*(given or ()), *[own.id for own in model.ignored if own.label == str(own.id)]]
    if model:
        return list(given or ())
    return list(given or void_by_default(censuses, len(names)))


def identify(
    found: MapValues, listed: list[Category], ignored: list[int | str], by_value: bool
) -> tuple[dict[int, Category], dict[int, str]]:
    """Each number's category, named if any are `listed`, and the reason for each left out."""
    named = name_values(found, listed, by_value) if listed else found.categories
    categories = found.categories | named
    reasons = {number: "ignored" for number, own in categories.items() if is_ignored(own, ignored)}
    if unnamed := categories.keys() - named.keys() - reasons.keys():
        cause = "which --class-names lacks. Add it there, or give --ignore-label"
        raise found.refusal(min(unnamed), cause)
    return categories, reasons


def new_classes(
    found: MapValues,
    listed: list[Category],
    categories: dict[int, Category],
    ignored: list[int | str],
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


def match_to_model(
    found: MapValues,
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
