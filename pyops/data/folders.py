"""Photos and their maps, matched by name."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from pyops.data.images import list_images

T = TypeVar("T")


def _natural(name: str) -> list[int | str]:
    """So that 2 comes before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def by_name(place: Path) -> dict[str, Path]:
    """A folder's images by their paths less the ending, or a pattern's by what `*` matches."""
    before, star, after = place.name.partition("*")
    folder, named = place.parent if star else place, dict[str, Path]()
    for path in list_images(folder):
        name = path.name if star else path.stem
        if star and not (name.startswith(before) and name.lower().endswith(after.lower())):
            continue
        own = name[len(before) : len(name) - len(after)] if star else name
        key = (path.parent.relative_to(folder) / own).as_posix()
        if named.setdefault(key, path) != path:
            raise ValueError(
                f"{named[key]} and {path} have the same name. Remove one, or choose between them "
                f"with a pattern such as '{folder / ('*' + path.suffix)}'"
            )
    if not named:
        raise ValueError(f"no image matches {place}")
    return named


def pairs(photos: Path, maps: Path) -> list[tuple[Path, Path]]:
    """Each photo with its map, in natural order. Maps that have no photo are passed over."""
    photos_by_name, maps_by_name = by_name(photos), by_name(maps)
    for name, photo in photos_by_name.items():
        if maps_by_name.get(name, photo) == photo:
            raise ValueError(
                f"{photo} has no map of the same name in {maps}. If the names differ by a suffix, "
                "give patterns such as 'data/*.color.png' and 'data/*.depth.png'"
            )
    return [
        (photos_by_name[name], maps_by_name[name]) for name in sorted(photos_by_name, key=_natural)
    ]


def listed_under(listed: Mapping[str, T], photo: Path, file: Path) -> T:
    """What `file` lists under the longest name with which the photo's path ends."""
    parts = Path(os.path.abspath(photo)).parts
    for start in range(len(parts)):
        if (name := Path(*parts[start:]).as_posix()) in listed:
            return listed[name]
    raise ValueError(f"{photo} is not listed in {file}")


def map_of(photo: Path, named: Mapping[str, Path], maps: Path) -> Path:
    """Among `by_name(maps)`: that of the photo's name, or that less a word such as ".color"."""
    stem = Path(os.path.abspath(photo)).with_suffix("").as_posix()
    for name in stem, re.sub(r"[._-][A-Za-z]+$", "", stem):
        with contextlib.suppress(ValueError):
            return listed_under(named, Path(name), maps)
    raise ValueError(f"{photo} has no map of the same name in {maps}")
