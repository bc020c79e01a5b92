"""Which values some maps have, and whether those can be labels."""

import collections
import functools
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from pyops.io.classes import Colour, first_few
from pyops.io.images import Map, read_map, unpack

#: The value that many datasets give to pixels that are not labelled.
VOID = 255
# A value is on a soft edge if this share of its pixels border on another value.
_EDGE_SHARE = 0.8


@dataclass(frozen=True)
class Encoding:
    """How the pixels of a set of maps become numbers."""

    use_exif: bool = True
    #: Values from this one up become 255, and the others 0.
    threshold: int | None = None
    #: Whether the numbers are colours, as 0xRRGGBB, and not greys or a palette's indices.
    by_colour: bool = False
    #: The number of a set pixel in a 1-bit map.
    white: int = 1

    def read_map(self, path: Path) -> Map:
        found = read_map(path, use_exif=self.use_exif, allow_jpeg=self.threshold is not None)
        values = found.values
        if found.is_bilevel:
            white = self.white if self.threshold is None else 255
            return Map(values * white, is_bilevel=True)
        if self.threshold is not None:
            if found.palette or found.is_colour:  # Its brightest channel counts.
                red, green, blue = [found.colours() >> shift & 255 for shift in (16, 8, 0)]
                values = red.maximum(green).maximum(blue)
            return Map((values >= self.threshold) * 255)
        if values.is_floating_point():
            if (values != values.long()).any():
                raise ValueError(f"{path} has labels that are not whole numbers")
            return Map(values.long())
        return found

    def read(self, path: Path) -> Tensor:
        """Int64 [H, W]."""
        found = self.read_map(path)
        return found.colours() if self.by_colour else found.values


@dataclass(frozen=True)
class Census:
    """What one map holds."""

    path: Path
    #: By value, the number of pixels, and of those with another value to their right or below.
    pixels: dict[int, int]
    edge_pixels: dict[int, int]
    #: Of each value that it has. Empty if the map is grey.
    colours: dict[int, Colour]
    #: Whether it is in full colour, so that its values are no indices.
    is_colour: bool
    is_bilevel: bool


def _count(values: np.ndarray) -> dict[int, int]:
    """Maps have long runs, and those are far quicker to sort than pixels."""
    flat = values.ravel()
    starts = np.flatnonzero(np.diff(flat, prepend=flat[:1] - 1))
    present, places = np.unique(flat[starts], return_inverse=True)
    counts = np.bincount(places, np.diff(starts, append=flat.size)).astype(np.int64)
    return dict(zip(present.tolist(), counts.tolist(), strict=True))


def census_of(found: Map, path: Path, max_values: int) -> Census:
    values = found.values.numpy()
    pixels = _count(values)
    if len(pixels) > max_values:
        raise ValueError(f"{path} has {len(pixels)} values, and a map may have {max_values}")
    is_edge = np.zeros(values.shape, bool)
    is_edge[:-1] = values[:-1] != values[1:]
    is_edge[:, :-1] |= values[:, :-1] != values[:, 1:]
    colours = {}
    if found.palette or found.is_colour:
        colours = {v: found.palette[v] if found.palette else unpack(v) for v in pixels}
    return Census(path, pixels, _count(values[is_edge]), colours, found.is_colour, found.is_bilevel)


def take_census(path: Path, encoding: Encoding, max_values: int) -> Census:
    """A run opens its labels several times, so this is kept for as long as the file is the same."""
    status = os.stat(path)
    return _cached_census(path, encoding, max_values, (status.st_mtime_ns, status.st_size))


@functools.lru_cache(maxsize=200_000)
def _cached_census(path: Path, encoding: Encoding, max_values: int, version: object) -> Census:
    return census_of(encoding.read_map(path), path, max_values)


def refuse_soft_edges(censuses: Sequence[Census]) -> None:
    """Blurring, resizing or JPEG leaves many values that occur only along the edges of others."""
    pixels, edge_pixels = collections.Counter[int](), collections.Counter[int]()
    for census in censuses:
        pixels.update(census.pixels)
        edge_pixels.update(census.edge_pixels)
    soft = {value for value, count in pixels.items() if edge_pixels[value] > _EDGE_SHARE * count}
    are_few_pixels = 2 * sum(pixels[value] for value in soft) < pixels.total()
    if len(soft) >= 3 and 2 * len(soft) >= len(pixels) and are_few_pixels:
        example = max(censuses, key=lambda census: len(soft & census.pixels.keys()))
        raise ValueError(
            f"{example.path} seems to have soft edges: {len(soft)} of the maps' {len(pixels)} "
            "values occur only in thin lines or specks. If the masks are binary, give "
            "--mask-threshold 128. Otherwise save them without smoothing, or give --class-names "
            "with a name for each value"
        )


def is_in_a_row(values: Iterable[int], first: int) -> bool:
    ordered = sorted(values)
    return ordered == list(range(first, first + len(ordered)))


def looks_like_instances(values_by_map: Collection[Collection[int]]) -> bool:
    """Each map counts from 1 with no gaps, and they stop at different numbers."""
    objects = [[value for value in values if value not in (0, VOID)] for values in values_by_map]
    counts = {len(values) for values in objects if values}
    return len(counts) >= 2 and max(counts) >= 3 and all(is_in_a_row(own, 1) for own in objects)


def void_by_default(censuses: Sequence[Census], num_names: int) -> list[int]:
    """255 is the object in a mask of 0 and 255, and marks void among classes numbered in a row."""
    values = sorted({value for census in censuses for value in census.pixels})
    if VOID not in values or values == [0, VOID] or len(values) > VOID:
        return []
    others = [value for value in values if value != VOID]
    with_void = [census for census in censuses if VOID in census.pixels]
    is_beside_a_class = any(census.pixels.keys() - {0, VOID} for census in with_void)
    if is_beside_a_class and (is_in_a_row(others, 0) or is_in_a_row(others, 1)):
        return [VOID]
    if num_names > len(values) and others[-1] < num_names <= VOID:
        return [VOID]
    raise ValueError(
        f"{with_void[0].path} has the label 255, which beside {first_few(others, 8)} may be a "
        "class or mark void. Say which with --ignore-label 255 or --ignore-label none"
    )
