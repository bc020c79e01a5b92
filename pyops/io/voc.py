"""Pascal VOC's labels: an XML file for each photo."""

import dataclasses
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, fromstring

import msgspec

from pyops.io.classes import Category, by_id, clean_name, natural_key
from pyops.io.dataset import Annotation, Dataset
from pyops.io.images import Size, size_from
from pyops.io.text import read_bytes, validated


class _Corners(msgspec.Struct):
    xmin: float
    ymin: float
    xmax: float
    ymax: float


class _Object(msgspec.Struct):
    name: str
    bndbox: _Corners
    difficult: bool = False


def _parse(path: Path) -> Element:
    content = read_bytes(path)
    try:
        root = fromstring(content)
    except (ParseError, ValueError, LookupError) as error:
        raise ValueError(f"{path} could not be read as XML: {error}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]  # Without any namespace.
    if root.tag != "annotation":
        raise ValueError(
            f"{path} is not in Pascal VOC's format: it has no <annotation> at its root"
        )
    return root


def _texts(element: Element) -> dict[str, Any]:
    return {child.tag: text for child in element if (text := (child.text or "").strip())}


def _size(root: Element) -> Size | None:
    return size_from(root.findtext("size/height"), root.findtext("size/width"))


def _objects(root: Element, path: Path) -> list[_Object]:
    """Without their parts, such as a person's hands, which have boxes too."""
    objects = []
    for number, element in enumerate(root.findall("object"), 1):
        fields = _texts(element)
        fields["difficult"] = fields.get("difficult", "").lower() in ("1", "true")
        if (box := element.find("bndbox")) is not None:
            fields["bndbox"] = _texts(box)
        objects.append(validated(fields, _Object, f"{path}: object {number}"))
    return objects


def _count_from_one(boxes: list[_Corners]) -> bool:
    corners = [msgspec.structs.astuple(box) for box in boxes]
    with_fractions = sum(any(number % 1 for number in own) for own in corners)
    return all(min(own) >= 1 for own in corners) and 2 * with_fractions <= len(boxes)


def read_voc(files: Dataset) -> Dataset:
    """`files` has each photo's label file. Difficult objects become crowds, which no score counts.

    VOC numbers pixels from 1, and a box includes its last. Many tools write the box's edges
    instead, counted from 0. That shows if any corner is 0, or most boxes have fractions.
    """
    sized, objects = [], []
    for image in files.images:
        root = _parse(image.label_file) if image.label_file else Element("annotation")
        sized.append(dataclasses.replace(image, size=_size(root)))
        objects.append(_objects(root, image.label_file or files.path))
    every = [own for listed in objects for own in listed]
    first = 1 if _count_from_one([own.bndbox for own in every]) else 0
    names = sorted({clean_name(own.name) for own in every}, key=natural_key)
    ids = {name: key for key, name in enumerate(names, 1)}
    for image, listed in zip(sized, objects, strict=True):
        for number, own in enumerate(listed, 1):
            x, y = own.bndbox.xmin - first, own.bndbox.ymin - first
            annotation = Annotation(
                ids[clean_name(own.name)],
                image.id,
                bbox=[x, y, own.bndbox.xmax - x, own.bndbox.ymax - y],
                iscrowd=own.difficult,
                position=number,
            )
            image.annotations.append(annotation)
    note = (
        "Corners are read as pixels counted from 1, as Pascal VOC defines them"
        if first
        else "Corners are read as edges counted from 0, because some are 0 or fractions"
    )
    categories = by_id(Category(key, name) for name, key in ids.items())
    return dataclasses.replace(
        files, images=sized, categories=categories, notes=[*files.notes, note]
    )
