"""The objects of a dataset that a model learns or is scored on, and the summary of them."""

import collections
import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import msgspec

from pyops.io import checks
from pyops.io.classes import Category, ClassTable, Id, first_few
from pyops.io.dataset import Annotation, Dataset, Field, Image
from pyops.io.names import ClassName
from pyops.io.source import Crowds
from pyops.io.summary import ClassCount, LeftOut, Summary, counted


@dataclass(frozen=True)
class Selection:
    #: Checked, and with one category for each class that it shares with the table.
    dataset: Dataset
    #: Each category's place in the table.
    places: dict[Id, int]
    summary: Summary


def named_categories(dataset: Dataset, names: Sequence[ClassName]) -> list[Category]:
    """Those that are in `names`, or all if there are no names."""
    categories = list(dataset.categories.values())
    if not names or dataset.format == "instance maps":
        return categories
    table = ClassTable([Category(f"name {n}", own.name) for n, own in enumerate(names)])
    places = table.match(dataclasses.replace(own, name=own.label) for own in categories)
    return [category for category in categories if category.id in places]


def classes_to_learn(dataset: Dataset, names: Sequence[ClassName]) -> list[Category]:
    """`named_categories`, which must have every name but that of the background."""
    categories = named_categories(dataset, names)
    table = ClassTable([dataclasses.replace(own, name=own.label) for own in categories])
    for own in names:
        is_background = own.name.strip("_").lower() == "background"
        if not is_background and not table.match([Category("", own.name)]):
            known = first_few(category.label for category in dataset.categories.values())
            raise ValueError(f"{dataset.path} has no category named {own.name!r}. It has {known}")
    return categories


def _is_crowd(annotation: Annotation) -> bool:
    return annotation.iscrowd in (1, "1", "true", "True")


def with_crowds_settled(dataset: Dataset, crowds: Crowds | None) -> Dataset:
    """Some tools set iscrowd on every mask that they store as RLE. Real crowds are rare."""
    if crowds == "objects":
        images = [
            dataclasses.replace(
                image,
                annotations=[msgspec.structs.replace(a, iscrowd=False) for a in image.annotations],
            )
            for image in dataset.images
        ]
        return dataset.with_images(images)
    if crowds is None:
        totals = collections.Counter(own.category_id for own in dataset.annotations())
        masks: dict[Id, list[tuple[Image, Annotation]]] = {}
        for image in dataset.images:
            for own in image.annotations:
                if _is_crowd(own) and isinstance(own.segmentation, dict):
                    masks.setdefault(own.category_id, []).append((image, own))
        for key, placed in masks.items():
            is_from_cvat = (
                isinstance(given := placed[0][1].attributes, dict) and "occluded" in given
            )
            if is_from_cvat or 2 * len(placed) > totals[key]:
                raise ValueError(
                    f"{dataset.locate(*placed[0])}: it has iscrowd, like {len(placed)} of the "
                    f"{totals[key]} annotations of {dataset.categories[key].label!r}, and crowds "
                    "are neither learnt nor scored. CVAT marks all brush masks so. Give --crowds "
                    "objects if each is one object, or --crowds ignore if they are crowds"
                )
    return dataset


def _why_left_out(annotation: Annotation, dataset: Dataset) -> str | None:
    if annotation.iscrowd:
        return "marked as difficult" if dataset.format == "Pascal VOC" else "marked as crowds"
    if annotation.keypoints is not None and not annotation.count_keypoints():
        return "no labelled keypoint"
    return None


def _is_off_photo(annotation: Annotation, image: Image) -> bool:
    if not (annotation.bbox and image.size):
        return False
    (x, y, width, height), (rows, columns) = annotation.bbox, image.size
    return min(x + width, columns) <= max(x, 0) or min(y + height, rows) <= max(y, 0)


def summarise(
    dataset: Dataset, table: ClassTable | None = None, places: dict[Id, int] | None = None
) -> Summary:
    """Of a checked dataset: by the classes of `table`, or else by its own."""
    if table is None or places is None:
        table = ClassTable(list(dataset.categories.values()))
        places = {key: place for place, key in enumerate(dataset.categories)}
    objects, photos = collections.Counter[int](), collections.Counter[int]()
    reasons, off_photo = collections.Counter[tuple[Id, str]](), []
    for image in dataset.images:
        used = []
        for annotation in image.annotations:
            if reason := _why_left_out(annotation, dataset):
                reasons[annotation.category_id, reason] += 1
                continue
            used.append(places[annotation.category_id])
            if _is_off_photo(annotation, image):
                off_photo.append((image, annotation))
        objects.update(used)
        photos.update(set(used))
    unit = "segments" if dataset.format == "COCO panoptic" else "objects"
    has_ids = dataset.format not in ("Pascal VOC", "instance maps")
    stored = {place: str(key) if has_ids else "-" for key, place in places.items()}
    classes = [
        ClassCount(own.label, stored.get(place, ""), objects[place], photos[place])
        for place, own in enumerate(table.classes)
        if own.name != ""
    ]
    left_out = [
        LeftOut(dataset.categories[key].label, count, unit, reason)
        for (key, reason), count in reasons.items()
    ]
    notes = list(dataset.notes)
    if off_photo:
        notes.append(
            f"The boxes of {counted(len(off_photo), unit)} have no area on their photos, so they "
            f"cannot be learnt or found. The first is {dataset.locate(*off_photo[0])}"
        )
    left_out = [*dataset.left_out, *left_out]
    path, count = str(dataset.path), len(dataset.images)
    return Summary(path, dataset.format, count, unit, classes, left_out, notes)


def without_categories(dataset: Dataset, reasons: dict[Id, str]) -> Dataset:
    """Their objects are counted in `left_out`."""
    counts = collections.Counter(own.category_id for own in dataset.annotations())
    left_out = [
        LeftOut(own.label, counts[key], "objects", reasons[key])
        for key, own in dataset.categories.items()
        if key in reasons and counts[key]
    ]
    kept = {key: own for key, own in dataset.categories.items() if key not in reasons}
    return dataclasses.replace(dataset.relabelled(kept), left_out=[*dataset.left_out, *left_out])


def _merged(dataset: Dataset, places: dict[Id, int]) -> tuple[Dataset, dict[Id, int]]:
    """Categories that are one class, such as "Car" and "car", become the first of them."""
    first: dict[int, Category] = {}
    merged = {key: first.setdefault(places[key], own) for key, own in dataset.categories.items()}
    if len(first) < len(merged):
        dataset = dataset.relabelled(merged)
    return dataset, {category.id: place for place, category in first.items()}


def select(
    dataset: Dataset,
    table: ClassTable,
    fields: Collection[Field],
    *,
    names: Sequence[ClassName] = (),
    crowds: Crowds | None = "ignore",
    fill_boxes: bool = False,
) -> Selection:
    """The objects of the table's classes, and of `names` if given. Only those are checked."""
    chosen = named_categories(dataset, names)
    if not chosen:
        raise ValueError(f"{dataset.path} has no object on these photos, and names no class")
    places = table.match(chosen)
    if not places:
        hint = ". Name its class with --class-names" if dataset.format == "instance maps" else ""
        raise ValueError(
            f"{dataset.path} has none of the model's categories, "
            f"{first_few(own.label for own in table.classes if own.name != '')}. It has "
            f"{first_few(own.label for own in chosen)}{hint}"
        )
    reasons = dict.fromkeys(dataset.categories.keys() - places.keys(), "not in --class-names")
    reasons |= {own.id: "the model has no such class" for own in chosen if own.id not in places}
    dataset, places = _merged(without_categories(dataset, reasons), places)
    dataset = checks.checked(with_crowds_settled(dataset, crowds), fields, fill_boxes=fill_boxes)
    return Selection(dataset, places, summarise(dataset, table, places))


def select_segments(dataset: Dataset, table: ClassTable) -> Selection:
    """For the panoptic format, whose scores count a category that the table lacks as missed.

    Those get the places after the table's.
    """
    places, classes = table.match(dataset.categories.values()), list(table.classes)
    if not places:
        names = first_few(own.label for own in classes)
        raise ValueError(f"{dataset.path} has none of the model's categories, {names}")
    used = {segment.category_id for segment in dataset.annotations()}
    unknown = [own for key, own in dataset.categories.items() if key not in places]
    places |= {own.id: place for place, own in enumerate(unknown, len(classes))}
    dataset, places = _merged(checks.checked(dataset, ["bbox"]), places)
    if missed := ", ".join(own.label for own in unknown if own.id in used):
        note = f"The model has no such class, so it scores 0 on: {missed}"
        dataset = dataclasses.replace(dataset, notes=[*dataset.notes, note])
    return Selection(dataset, places, summarise(dataset, ClassTable(classes + unknown), places))
