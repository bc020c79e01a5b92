"""COCO's annotation files."""

import contextlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import pyops
from pyops._extras import require

Record = dict[str, Any]


@contextlib.contextmanager
def reading(path: Path | str, what: str) -> Iterator[None]:
    """Names the file, and `what` in it, for any field that is missing or of the wrong form."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{path}: {what} lacks {error}, which COCO's format needs") from None
    except (TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path}: {what} is not in COCO's format: {error}") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON in UTF-8 or UTF-16: {error}") from None


@dataclass(frozen=True)
class Entry:
    """One photo of a file, and what is on it."""

    id: Any
    name: str
    size: tuple[int, int]
    annotations: list[Record] = field(default_factory=list)


@dataclass(frozen=True)
class CocoFile:
    path: Path
    entries: list[Entry]
    categories: dict[int, Record]

    @classmethod
    def read(cls, path: Path) -> "CocoFile":
        return cls.of(read_json(path), path)

    @classmethod
    def of(cls, content: Any, path: Path) -> "CocoFile":
        with reading(path, "the file"):
            categories = {int(category["id"]): category for category in content["categories"]}
            entries = {
                # Tools on Windows write backslashes.
                i["id"]: Entry(
                    i["id"],
                    i.get("file_name", "").replace("\\", "/"),
                    (int(i["height"]), int(i["width"])),
                )
                for i in content["images"]
            }
            if len(entries) < len(content["images"]):
                raise ValueError("two images have the same id")
            annotations = list(content["annotations"])
        for index, annotation in enumerate(annotations):
            with reading(path, f"annotations[{index}]"):
                for key, known in ("image_id", entries), ("category_id", categories):
                    if annotation[key] not in known:
                        raise ValueError(f"its {key}, {annotation[key]!r}, is not listed")
                entries[annotation["image_id"]].annotations.append(annotation)
        return cls(path, list(entries.values()), categories)

    def matching(self, ids: Sequence[int], names: Sequence[str]) -> dict[int, int]:
        """Each category's place, from 1, among another file's: by name, or if it has none by id."""
        exact = {pair: place for place, pair in enumerate(zip(ids, names, strict=True), 1)}
        named = {name.casefold(): place for (_, name), place in exact.items()}
        numbered = {key: place for (key, name), place in exact.items() if name}
        found = {
            key: exact.get((key, name_of(own))) or named.get(name_of(own).casefold())
            if own.get("name")
            else numbered.get(key)
            for key, own in self.categories.items()
        }
        return {key: place for key, place in found.items() if place}

    def only(self, categories: Collection[int]) -> "CocoFile":
        entries = [
            replace(e, annotations=[a for a in e.annotations if a["category_id"] in categories])
            for e in self.entries
        ]
        return CocoFile(self.path, entries, {key: self.categories[key] for key in categories})


def name_of(category: Mapping[str, Any]) -> str:
    return str(category.get("name", category["id"]))


def mask_of(annotation: Record, size: tuple[int, int]) -> Tensor:
    """Bool [H, W], from polygons or either form of RLE."""
    require("models", "pycocotools")
    from pycocotools import mask as masks

    shape = annotation["segmentation"]
    if isinstance(shape, dict):
        pyops.mask_iou([shape], [{"size": size, "counts": [size[0] * size[1]]}])  # Checks the runs.
        encoded = masks.frPyObjects(shape, *size) if isinstance(shape["counts"], list) else shape
    elif not shape:
        raise ValueError("it has a box and no outline")
    elif polygons := [polygon for polygon in shape if len(polygon) >= 6]:
        # Pycocotools' time and memory follow the length of the outline.
        if not all(abs(number) <= 4 * max(size) for polygon in polygons for number in polygon):
            raise ValueError("its outline lies far outside the photo")
        encoded = masks.merge(masks.frPyObjects(polygons, *size))
    else:
        return torch.zeros(size, dtype=torch.bool)
    return torch.from_numpy(masks.decode(encoded)).bool()


def box_of(annotation: Record) -> Tensor:
    """(x1, y1, x2, y2)."""
    x, y, width, height = map(float, annotation["bbox"])
    box = torch.tensor([x, y, x + width, y + height])
    if not (box.isfinite().all() and width >= 0 and height >= 0):
        raise ValueError(f"its bbox is {annotation['bbox']}")
    return box


def boxes_of(annotations: Sequence[Record]) -> Tensor:
    return torch.stack(list(map(box_of, annotations))) if annotations else torch.zeros(0, 4)
