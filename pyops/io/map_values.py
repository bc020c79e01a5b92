"""The values or colours that a set of label maps has."""

import collections
from collections.abc import Collection, Sequence
from pathlib import Path

from pyops.io.census import (
    Census,
)
from pyops.io.classes import Category, Colour, hex_colour
from pyops.io.images import pack, unpack

#: More values than this are a photo's, a depth map's or objects' numbers, and no classes.
MAX_CLASSES = 2000


def is_by_colour(censuses: Sequence[Census], known: Collection[Category]) -> bool:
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


def refuse_numbers_among_colours(censuses: Sequence[Census], known: Collection[Category]) -> None:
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


class MapValues:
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
