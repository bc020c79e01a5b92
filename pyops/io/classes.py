"""Classes, and matching one list of them to another by name or colour."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
Id = int | str
Colour = tuple[int, int, int]
#: The one class of maps that number instances, if it is not given a name.
UNNAMED = "object"


@dataclass(frozen=True)
class Category:
    id: Id
    #: None if the labels only number it.
    name: str | None = None
    #: In the palette or colour table of a set of maps.
    colour: Colour | None = None
    #: In the panoptic format, whether its objects can be counted.
    isthing: bool | None = None
    keypoints: Sequence[str] = ()
    #: Pairs of keypoints, counted from 0.
    skeleton: Sequence[tuple[int, int]] = ()
    sigmas: Sequence[float] | None = None

    @property
    def label(self) -> str:
        """What it is shown as."""
        return self.name or str(self.id)

    @property
    def names_keypoints(self) -> bool:
        return has_keypoint_names(self.keypoints)

    def to_coco(self) -> dict[str, Any]:
        record = {"id": self.id, "name": self.label, "isthing": self.isthing, "sigmas": self.sigmas}
        return record | {"keypoints": self.keypoints if self.names_keypoints else ()}


def numbered_keypoints(count: int) -> list[str]:
    """What stands for the names of keypoints that have none."""
    return [str(number) for number in range(count)]


def has_keypoint_names(keypoints: Sequence[str]) -> bool:
    return list(keypoints) != numbered_keypoints(len(keypoints))


def natural_key(name: object) -> list[int | str]:
    """Sorts 2 before 10."""
    parts = re.split(r"([0-9]+)", str(name))
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def by_id(categories: Iterable[Category]) -> dict[Id, Category]:
    """In rising order."""

    def order(category: Category) -> tuple[int, list[int | str]]:
        return (0, [category.id]) if isinstance(category.id, int) else (1, natural_key(category.id))

    return {category.id: category for category in sorted(categories, key=order)}


def with_aliases(listed: dict[Id, T]) -> dict[Id, T]:
    """Also finds the id 7 as "7", and "7" as 7. Files often mix the two."""
    aliases: dict[Id, T] = {}
    for key, value in listed.items():
        if isinstance(key, int):
            aliases[str(key)] = value
        elif re.fullmatch(r"-?[0-9]{1,30}", key):
            aliases[int(key)] = value
    return aliases | listed


def clean_name(name: str) -> str:
    """Without the differences that cannot be seen: stray spaces, and how accents are encoded."""
    visible = re.sub("[\x00-\x1f\x7f-\x9f\u200b\ufeff]", " ", name)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def loose_name(name: str) -> str:
    """The same for "Traffic light" and "traffic_light", and for "_background_" without its ends."""
    name = clean_name(name)
    return re.sub(r"(?<=\w)[ _-]+(?=\w)", " ", name.strip("_") or name).casefold()


def hex_colour(colour: Colour) -> str:
    return "#" + bytes(colour).hex()


def first_few(names: Iterable[object], count: int = 12) -> str:
    """For a message."""
    texts = list(map(str, names))
    return ", ".join(texts[:count]) + (", ..." if len(texts) > count else "")


@dataclass(frozen=True)
class ClassTable:
    """A model's classes, in the order of its outputs."""

    classes: Sequence[Category]

    @classmethod
    def of(
        cls,
        ids: Sequence[Id],
        names: Sequence[str],
        colours: Sequence[Sequence[int] | None] = (),
    ) -> "ClassTable":
        """From the lists that a run stores. An empty name marks an output that is never used."""
        classes = []
        for place, (key, name) in enumerate(zip(ids, names, strict=True)):
            colour = colours[place] if colours else None
            rgb = (colour[0], colour[1], colour[2]) if colour else None
            classes.append(Category(key, clean_name(name), rgb))
        return cls(classes)

    @property
    def has_names(self) -> bool:
        return any(known.label != str(known.id) for known in self.classes)

    def match(self, categories: Iterable[Category]) -> dict[Id, int]:
        """The place in the table of each category that is in it.

        A category is known by its name. Without one it is known by its colour, if the table has
        colours. Its id counts only where there is nothing else, or to choose between equals.
        """
        categories = list(categories)
        is_one_to_one = len(self.classes) == len(categories) == 1
        if is_one_to_one and UNNAMED in (self.classes[0].name, categories[0].name):
            return {categories[0].id: 0}
        named = [category for category in categories if category.name]
        places = self._match_by(lambda category: category.name, named, set())
        # Case and punctuation are overlooked last, because "a" and "A" can be two classes.
        rest = [category for category in named if category.id not in places]
        places |= self._match_by(
            lambda category: category.name and loose_name(category.name), rest, set(places.values())
        )
        has_colours = any(known.colour for known in self.classes)
        has_names = self.has_names or bool(places)
        coloured, numbered = [], []
        for category in categories:
            if category.id in places or (category.name and has_names):
                continue
            if category.colour and has_colours:
                coloured.append(category)
            else:
                numbered.append(category)
        places |= self._match_by(lambda category: category.colour, coloured, set())
        places |= self._match_by(lambda category: str(category.id), numbered, set())
        # A class that no training map had has no colour.
        with_colours = {place for place, known in enumerate(self.classes) if known.colour}
        rest = [category for category in coloured if category.id not in places]
        places |= self._match_by(lambda category: str(category.id), rest, with_colours)
        return {own.id: places[own.id] for own in categories if own.id in places}

    def ids_in(self, categories: Collection[Category]) -> list[Id]:
        """Each class's id among `categories`. One that is not there gets an id that none has."""
        if not categories:
            return [known.id for known in self.classes]
        ids = {place: key for key, place in reversed(self.match(categories).items())}
        taken = {str(category.id) for category in categories}
        free = (key for key in itertools.count(len(taken) + 1) if str(key) not in taken)
        return [ids[place] if place in ids else next(free) for place in range(len(self.classes))]

    def _match_by(
        self, key: Callable[[Category], Hashable], categories: list[Category], taken: set[int]
    ) -> dict[Id, int]:
        candidates: dict[Hashable, dict[Id, int]] = {}
        for place, known in enumerate(self.classes):
            if place not in taken and known.name != "":
                candidates.setdefault(key(known), {})[known.id] = place
        places = {}
        for category in categories:
            if equals := candidates.get(key(category)):
                places[category.id] = equals.get(category.id, max(equals.values()))
        return places
