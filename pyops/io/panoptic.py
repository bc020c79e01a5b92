"""COCO's panoptic format: a JSON file, and a folder of its name with a PNG for each image."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from pyops._collector import collector_paused
from pyops.io import checks, coco
from pyops.io.classes import ClassTable, Id, with_aliases
from pyops.io.dataset import Annotation, Dataset, Image
from pyops.io.images import read_map
from pyops.io.source import chosen_items
from pyops.io.summary import LeftOut
from pyops.io.text import read_json, validated

Segments = list[dict[str, Any]]


class _Segment(msgspec.Struct):
    id: Annotated[int, msgspec.Meta(gt=0, lt=2**24)]
    category_id: Id
    iscrowd: Any = False
    bbox: Any = None
    area: Any = None


class _PanopticImage(msgspec.Struct):
    image_id: Id
    file_name: str
    segments_info: list[_Segment]


class _Panoptic(msgspec.Struct):
    annotations: list[_PanopticImage]
    images: list[coco.ListedImage] = []
    categories: list[coco.ListedCategory] = []


def parse_panoptic(content: Any, path: Path, truth: Dataset | None = None) -> Dataset:
    """Ground truth in the panoptic format, or with `truth` results for it.

    Each image's `label_file` is its PNG, in the folder of the file's name. Results that list their
    own named categories keep them.
    """
    if isinstance(content, dict) and content.get("annotations") and not coco.is_panoptic(content):
        raise ValueError(f"{path} is not in COCO's panoptic format: it has no segments_info")
    file = validated(content, _Panoptic, path)
    categories = coco.parse_categories(file.categories, path, panoptic=truth is None)
    if truth and not any(category.name for category in categories.values()):
        categories = truth.categories
    if not categories:
        raise ValueError(f"{path} lists no categories")
    listed = truth.images if truth else coco.parse_images(file.images, path)
    known_images = with_aliases({image.id: image for image in listed})
    known_categories = with_aliases(categories)
    coco.require_unique([own.image_id for own in file.annotations], "annotations", path)
    images = {}
    for index, own in enumerate(file.annotations):
        place = f"{path}: annotations[{index}]"
        if listed and own.image_id not in known_images:
            where = f"in {truth.path}" if truth else "listed"
            raise ValueError(f"{place}: its image_id, {own.image_id!r}, is not {where}")
        image = known_images.get(own.image_id, Image(own.image_id, "", None))
        coco.require_unique(
            [s.id for s in own.segments_info], f"annotations[{index}].segments_info", path
        )
        segments = []
        for position, segment in enumerate(own.segments_info):
            if segment.category_id not in known_categories:
                place += f".segments_info[{position}]"
                raise coco.not_listed(place, "category_id", segment.category_id)
            segments.append(
                Annotation(
                    known_categories[segment.category_id].id,
                    image.id,
                    bbox=segment.bbox,
                    area=segment.area,
                    iscrowd=segment.iscrowd,
                    segment_id=segment.id,
                    position=position,
                )
            )
        label_file = path.with_suffix("") / coco.posix_name(own.file_name)
        images[image.id] = dataclasses.replace(image, annotations=segments, label_file=label_file)
    ordered = [images[image.id] for image in listed if image.id in images] or list(images.values())
    unlabelled = [image for image in listed if image.id not in images]
    left_out = [LeftOut("", len(unlabelled), "images", "no annotation")] if unlabelled else []
    return Dataset(path, "COCO panoptic", ordered, categories, left_out=left_out)


def read_panoptic(path: Path) -> Dataset:
    """Ground truth. `read_segment_ids` reads and checks each PNG."""
    with collector_paused():
        return checks.checked(parse_panoptic(read_json(path), path), ())


def read_results(path: Path, truth: Dataset, items: str = ":") -> Dataset:
    """For the `items` of `truth` in their order, and with its categories."""
    with collector_paused():
        results = parse_panoptic(read_json(path), path, truth)
    by_id = {image.id: image for image in results.images}
    wanted = [image.id for image in chosen_items(truth.images, items, truth.path)]
    if missing := [key for key in wanted if key not in by_id]:
        raise ValueError(f"{path} has nothing for the image {missing[0]!r}. --items scores a part")
    results = results.with_images([by_id[key] for key in wanted])
    listed = list(truth.categories.values())
    places = ClassTable(listed).match(results.categories.values())
    for image in results.images:
        for segment in image.annotations:
            if segment.category_id not in places:
                name = results.categories[segment.category_id].label
                place = results.locate(image, segment)
                raise ValueError(f"{place}: its category, {name!r}, is not in {truth.path}")
    return results.relabelled({key: listed[place] for key, place in places.items()})


def read_segment_ids(image: Image) -> Tensor:
    """[H, W]: each pixel's segment, or 0 for void."""
    assert image.label_file is not None
    colours = read_map(image.label_file).colours().long()
    ids = colours >> 16 | colours & 0xFF00 | (colours & 0xFF) << 16  # Red is the lowest byte.
    if image.size and ids.shape != image.size:
        raise ValueError(
            f"{image.label_file} is {ids.shape[1]} x {ids.shape[0]}, and its image "
            f"{image.size[1]} x {image.size[0]}"
        )
    listed = {0, *[segment.segment_id for segment in image.annotations]}
    if stray := set(ids.unique_consecutive().tolist()) - listed:
        raise ValueError(f"{image.label_file} has the id {min(stray)}, which segments_info lacks")
    return ids


def segments_info(image: Image) -> Segments:
    return [
        {"id": segment.segment_id, "category_id": segment.category_id, "iscrowd": segment.iscrowd}
        for segment in image.annotations
    ]


def read_pair(result: Image, truth: Image) -> tuple[Tensor, Segments, Tensor, Segments]:
    """One image's result and ground truth, as `PanopticQuality` takes them."""
    true_ids = read_segment_ids(truth)
    result = dataclasses.replace(result, size=(true_ids.shape[0], true_ids.shape[1]))
    return read_segment_ids(result), segments_info(result), true_ids, segments_info(truth)


def as_colours(ids: Tensor) -> Tensor:
    """[H, W, 3], as a PNG holds segment ids."""
    return torch.stack([ids, ids >> 8, ids >> 16], dim=2).byte()
