"""Maps that give each object of a photo a number or colour of its own. All are of one class."""

import dataclasses
from pathlib import Path

from torch import Tensor

from pyops.io import rle
from pyops.io.census import VOID, Census, Encoding, census_of, is_in_a_row, refuse_soft_edges
from pyops.io.classes import UNNAMED, Category, Id, first_few, hex_colour
from pyops.io.dataset import Annotation, Dataset
from pyops.io.source import Source
from pyops.io.summary import LeftOut

_MAX_OBJECTS = 2**16
# Of a map whose masks are all held at once. A photo that is given by mistake has far more values.
_MAX_MASKS = 255


def _is_void(census: Census) -> bool:
    """As in Pascal VOC, where 255 is a border round objects that are numbered from 1."""
    others = census.pixels.keys() - {0, VOID}
    return VOID in census.pixels and 0 < len(others) < VOID - 1 and is_in_a_row(others, 1)


def _background(census: Census) -> int:
    """0 or black, whichever covers more. An optimiser may give black any place in a palette."""
    black = [value for value, colour in census.colours.items() if colour == (0, 0, 0)]
    return max([0, *black], key=lambda value: census.pixels.get(value, 0))


def _class_name(source: Source) -> str:
    names = [own.name for own in source.names()]
    if len(names) == 2 and names[0].strip("_").lower() == "background":
        names.pop(0)
    if len(names) > 1:
        raise ValueError(
            f"the maps in {source.labels} number objects of one class, and --class-names has "
            f"{first_few(names)}. For several classes, use COCO's or YOLO's format"
        )
    return names[0] if names else UNNAMED


def read_instances(files: Dataset, source: Source) -> Dataset:
    """`files` has each photo's map. 0, or black, is the background."""
    encoding = Encoding(source.exif != "ignore", source.mask_threshold)
    censuses, masks = [], []
    for image in files.images:
        assert image.label_file is not None
        found = encoding.read_map(image.label_file)
        censuses.append(census_of(found, image.label_file, _MAX_OBJECTS))
        masks.append(rle.encode_values(found.values))
    if source.ignore_label is None:
        _refuse_soft_masks(censuses)
    ignored: set[Id] = {str(label).lower() for label in source.ignore_label or ()}
    if source.ignore_label is None and any(map(_is_void, censuses)):
        ignored = {str(VOID)}

    images, ignored_pixels, has_background = [], 0, False
    for image, census, by_value in zip(files.images, censuses, masks, strict=True):
        background, annotations = _background(census), []
        for value, count in census.pixels.items():
            colour = census.colours.get(value)
            if str(value) in ignored or (colour and hex_colour(colour) in ignored):
                ignored_pixels += count
            elif value != background:
                mask = by_value[value]
                annotations.append(Annotation(1, image.id, None, mask, area=count, position=value))
        has_background = has_background or len(annotations) < len(census.pixels)
        images.append(dataclasses.replace(image, annotations=annotations))
    if not has_background and source.ignore_label is None:
        raise ValueError(
            f"{censuses[0].path} and the other maps have no background of 0 or black. Give its "
            "value or colour with --ignore-label, or --ignore-label none if there is none"
        )

    left_out, notes = list(files.left_out), list(files.notes)
    if ignored_pixels:
        left_out.append(LeftOut(first_few(sorted(ignored)), ignored_pixels, "pixels", "no object"))
    if all(len(image.annotations) <= 1 for image in images):
        notes.append("No map has more than one object. Objects that share a value count as one")
    categories: dict[Id, Category] = {1: Category(1, _class_name(source))}
    return Dataset(files.path, "instance maps", images, categories, notes, left_out)


def read_object_masks(path: Path, *, use_exif: bool = True) -> list[Tensor]:
    """A bool [H, W] mask for each object of one map, in the order of their values."""
    found = Encoding(use_exif).read_map(path)
    census = census_of(found, path, _MAX_OBJECTS)
    try:
        _refuse_soft_masks([census])
    except ValueError:  # Its message offers options that only a dataset has.
        raise ValueError(
            f"{path} seems to have soft edges. Save it without smoothing, with one value for each "
            "object"
        ) from None
    others = {_background(census), VOID} if _is_void(census) else {_background(census)}
    if not (values := sorted(census.pixels.keys() - others)):
        raise ValueError(f"{path} has no object, only the background")
    if len(values) > _MAX_MASKS:
        raise ValueError(f"{path} has {len(values)} objects, and may have {_MAX_MASKS}")
    return [found.values == value for value in values]


def _refuse_soft_masks(censuses: list[Census]) -> None:
    """Objects that are numbered in a row are objects, however small they are."""
    refuse_soft_edges([c for c in censuses if not is_in_a_row(c.pixels.keys() - {0, VOID}, 1)])
