"""Opening photos with their labels, in whichever format those are."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import ParamSpec

from pyops._collector import collector_paused
from pyops.io import coco, folders, instances, panoptic, voc, yolo
from pyops.io.captions import (
    are_captions,
    parse_coco_captions,
    read_caption_files,
    with_clean_captions,
)
from pyops.io.classes import Category, by_id
from pyops.io.dataset import Dataset
from pyops.io.images import Photo
from pyops.io.keypoints import with_keypoint_counts
from pyops.io.source import Source, paired_files, with_items, with_sizes
from pyops.io.text import read_json

P = ParamSpec("P")
_opened: ContextVar[dict[str, Dataset] | None] = ContextVar("opened", default=None)


@contextlib.contextmanager
def reading_once() -> Iterator[None]:
    """Inside it, labels that are opened again with the same options are not read again."""
    token = _opened.set({})
    try:
        yield
    finally:
        _opened.reset(token)


def _remembered(read: Callable[P, Dataset]) -> Callable[P, Dataset]:
    """Keeps the function's results until the end of `reading_once`."""

    @functools.wraps(read)
    def read_once(*args: P.args, **kwargs: P.kwargs) -> Dataset:
        if (opened := _opened.get()) is None:
            return read(*args, **kwargs)
        key = repr((read.__name__, args, kwargs))  # A source can hold lists, which have no hash.
        if key not in opened:
            opened[key] = read(*args, **kwargs)
        return opened[key]

    return read_once


@_remembered
def _read_coco(path: Path, keypoints: bool, captions: bool) -> Dataset:
    content = read_json(path)
    if captions and coco.is_captions(content):
        return parse_coco_captions(content, path)
    return coco.parse_coco(content, path, keypoints=keypoints)


@_remembered
def _read_panoptic(path: Path) -> Dataset:
    return panoptic.parse_panoptic(read_json(path), path)


def _with_listed_photos(dataset: Dataset, source: Source) -> Dataset:
    dataset = with_items(dataset, source.items)
    if dataset.has_captions:
        dataset = with_clean_captions(dataset)
    names = [image.file_name for image in dataset.images]
    paths = folders.locate_photos(Path(source.images), names, dataset.path)
    images = [
        dataclasses.replace(image, photo=Photo(path))
        for image, path in zip(dataset.images, paths, strict=True)
    ]
    return with_sizes(dataset.with_images(images), source.exif)


def _yolo_folder(source: Source) -> Path:
    """As YOLO's tools find it: the photos' path, with "labels" for its last "images"."""
    parts = list(Path(source.images).parts)
    if "*" in parts[-1]:
        parts.pop()
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def _read_yolo(files: Dataset, source: Source, description_file: Path | None) -> Dataset:
    if description_file:
        description: yolo.Description | None = yolo.read_description(description_file)
    else:
        description = yolo.find_description(folders.folder_of(files.path))
    if source.names_file:
        description = yolo.choose_description(description, yolo.read_description(source.names_file))
    files = with_sizes(with_items(files, source.items), source.exif)
    return yolo.read_yolo(files, description, source.names())


def _read_voc(files: Dataset, source: Source) -> Dataset:
    """All files are read, so that the classes and corners do not depend on `items`."""
    dataset = voc.read_voc(files)
    if source.names_file:  # It may list classes that these photos do not have.
        known = {category.name for category in dataset.categories.values()}
        names = dict.fromkeys(own.name for own in source.names() if own.name not in known)
        added = [Category(key, name) for key, name in enumerate(names, len(known) + 1)]
        categories = by_id([*dataset.categories.values(), *added])
        dataset = dataclasses.replace(dataset, categories=categories)
    return with_sizes(with_items(dataset, source.items), source.exif)


@_remembered
def open_labels(source: Source, *, keypoints: bool = False, captions: bool = False) -> Dataset:
    """Each image has its photo and size. Annotations are not checked yet, and maps not read.

    With `captions`, the labels may also be the photos' captions.
    """
    path = Path(source.labels)
    with collector_paused():
        if source.is_coco:
            return _with_listed_photos(_read_coco(path, keypoints, captions), source)
        is_yaml = path.suffix.lower() in (".yaml", ".yml")
        files = paired_files(source, _yolo_folder(source) if is_yaml else path)
        if captions and files.format == "YOLO" and not is_yaml and are_captions(files):
            captioned = read_caption_files(with_items(files, source.items))
            return with_sizes(with_clean_captions(captioned), source.exif)
        if files.format == "YOLO":
            return _read_yolo(files, source, path if is_yaml else None)
        if files.format == "Pascal VOC":
            return _read_voc(files, source)
        return with_sizes(with_items(files, source.items), source.exif)


@_remembered
def open_objects(source: Source, *, keypoints: bool = False, captions: bool = False) -> Dataset:
    """`open_labels`, with maps taken to number each photo's objects."""
    dataset = open_labels(source, keypoints=keypoints, captions=captions)
    if dataset.has_captions:
        for option in "class_names", "ignore_label", "mask_threshold", "crowds":
            if getattr(source, option) not in (None, (), []):
                flag = option.replace("_", "-")
                raise ValueError(f"{dataset.path} has captions, which have no use for --{flag}")
    elif dataset.format == "label maps":
        dataset = instances.read_instances(dataset, source)
    elif source.ignore_label or source.mask_threshold is not None:
        raise ValueError(
            f"{dataset.path} is in {dataset.format}'s format, and --ignore-label and "
            "--mask-threshold are for maps. Choose its classes with --class-names"
        )
    return with_keypoint_counts(dataset) if keypoints else dataset


def open_maps(source: Source) -> Dataset:
    """`open_labels`, where only maps will do."""
    if source.is_coco or (dataset := open_labels(source)).format != "label maps":
        raise ValueError(f"the labels must be a folder of maps, got {source.labels}")
    return dataset


@_remembered
def open_panoptic(source: Source) -> Dataset:
    if not source.is_coco:
        raise ValueError(f"the labels must be a COCO panoptic .json file, got {source.labels}")
    with collector_paused():
        return _with_listed_photos(_read_panoptic(Path(source.labels)), source)
