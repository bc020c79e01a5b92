"""Photos' captions: in COCO's file of captions, or in a text file for each photo."""

import dataclasses
import itertools
import re
from pathlib import Path
from typing import Any

import msgspec

from pyops.io import coco
from pyops.io.classes import Id, clean_name, first_few, with_aliases
from pyops.io.dataset import Dataset
from pyops.io.summary import LeftOut, Summary, counted
from pyops.io.text import read_lines, validated

# A class and at least four coordinates, also in forms that YOLO's reader goes on to refuse.
_YOLO_LINE = re.compile(r"[^\s,;]+(?:[\s,;]+[-+]?\.?\d[\d.eE+-]*){4,}")
# The number of text files that are looked at, to tell captions from YOLO's labels.
_FILES_TO_PROBE = 20


class _Caption(msgspec.Struct):
    image_id: Id
    caption: str


class _CaptionsFile(msgspec.Struct):
    images: list[coco.ListedImage]
    annotations: list[_Caption]


def parse_coco_captions(content: Any, path: Path) -> Dataset:
    """The images get no size, because a caption holds for a photo at any size."""
    file = validated(content, _CaptionsFile, path)
    images = coco.parse_images(file.images, path)
    captions: dict[Id, list[str]] = {image.id: [] for image in images}
    known = with_aliases(captions)
    for index, record in enumerate(file.annotations):
        if record.image_id not in known:
            raise coco.not_listed(f"{path}: annotations[{index}]", "image_id", record.image_id)
        known[record.image_id].append(record.caption)
    images = [
        dataclasses.replace(image, size=None, captions=captions[image.id]) for image in images
    ]
    return Dataset(path, "COCO captions", images, {})


def are_captions(files: Dataset) -> bool:
    """Whether the photos' text files hold captions, and not YOLO's rows of numbers."""
    contents = (read_lines(image.label_file) for image in files.images if image.label_file)
    first_lines = [
        lines[0][1] for lines in itertools.islice(filter(None, contents), _FILES_TO_PROBE)
    ]
    rows = sum(bool(_YOLO_LINE.fullmatch(line)) for line in first_lines)
    return 2 * rows < len(first_lines)


def read_caption_files(files: Dataset) -> Dataset:
    """Each line of a photo's text file is a caption."""
    images = [
        dataclasses.replace(image, captions=[line for _, line in read_lines(image.label_file)])
        if image.label_file
        else image
        for image in files.images
    ]
    return dataclasses.replace(files, format="text captions", images=images, notes=[])


def with_clean_captions(dataset: Dataset) -> Dataset:
    """Without stray spaces or blank captions, and without the photos that have no caption."""
    images, uncaptioned = [], []
    for image in dataset.images:
        if captions := [caption for caption in map(clean_name, image.captions) if caption]:
            images.append(dataclasses.replace(image, captions=captions))
        else:
            uncaptioned.append(image.file_name)
    if not images:
        raise ValueError(f"{dataset.path} has no caption for these photos")
    left_out = list(dataset.left_out)
    if uncaptioned:
        reason = f"no caption ({first_few(uncaptioned, 3)})"
        left_out.append(LeftOut("", len(uncaptioned), "photos", reason))
    return dataclasses.replace(dataset, images=images, left_out=left_out)


def summarise_captions(dataset: Dataset) -> Summary:
    captions = [caption for image in dataset.images for caption in image.captions]
    note = f"{counted(len(captions), 'captions')}, {len(set(captions)):,} of them distinct"
    path, count = str(dataset.path), len(dataset.images)
    return Summary(path, dataset.format, count, "captions", [], dataset.left_out, [note])
