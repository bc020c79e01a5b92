"""Masks as COCO stores them: polygons, or run-length encoding."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyops._extras import require
from pyops.io.images import Size
from pyops.ops._rle_counts import fills_mask
from pyops.ops.rle import Rle

Polygons = list[list[float]]


def check_rle(rle: Rle) -> None:
    """Raises unless the runs fill the mask exactly. COCO's tools score any string."""
    counts, (height, width) = rle["counts"], rle["size"]
    if isinstance(counts, str) and counts.startswith(("b'", 'b"')):
        raise ValueError(
            "its counts start with b', so they were saved by str(counts). Use counts.decode()"
        )
    if not fills_mask(counts, height, width):
        raise ValueError(
            f"its counts are damaged: they are not the runs of a {width} x {height} mask"
        )


def empty_rle(size: Size) -> Rle:
    return {"size": list(size), "counts": [size[0] * size[1]]}


def box_outline(bbox: Sequence[float]) -> Polygons:
    x, y, width, height = bbox
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


def encode_values(values: Tensor) -> dict[int, Rle]:
    """The mask of each value of an [H, W] map, in one pass however many there are."""
    size, flat = (values.shape[0], values.shape[1]), values.numpy().ravel(order="F")
    starts = np.flatnonzero(np.diff(flat, prepend=flat[0] - 1))
    runs = np.stack([starts, np.append(starts[1:], flat.size)], axis=1)
    runs = runs[np.argsort(flat[starts], kind="stable")]
    present, firsts = np.unique(flat[runs[:, 0]], return_index=True)
    masks = {}
    for value, own in zip(present.tolist(), np.split(runs, firsts[1:]), strict=True):
        counts = np.diff(own.ravel(), prepend=0, append=flat.size).tolist()
        uncompressed = {"size": list(size), "counts": counts if counts[-1] else counts[:-1]}
        masks[value] = compressed(uncompressed, size)
    return masks


@functools.cache
def _coco_masks() -> Any:
    require("models", "hotcoco")
    import hotcoco

    return hotcoco.mask


def compressed(segmentation: Polygons | Rle, size: Size) -> Rle:
    """As RLE whose counts are a string."""
    masks = _coco_masks()
    if isinstance(segmentation, list):
        return masks.merge(masks.frPyObjects(segmentation, *size))
    if isinstance(segmentation["counts"], list):
        return masks.frPyObjects(segmentation, *size)
    return segmentation


def decode(segmentation: Polygons | Rle, size: Size) -> Tensor:
    """Bool [H, W], from a segmentation that has been checked."""
    return torch.from_numpy(_coco_masks().decode(compressed(segmentation, size))).bool()


def area(segmentation: Polygons | Rle, size: Size) -> float:
    return float(_coco_masks().area(compressed(segmentation, size)))


def bbox(segmentation: Polygons | Rle, size: Size) -> list[float]:
    """[x, y, width, height]."""
    if isinstance(segmentation, dict):
        return _coco_masks().toBbox(compressed(segmentation, size)).tolist()
    numbers = [number for polygon in segmentation for number in polygon]
    return bbox_of_points(numbers[::2], numbers[1::2])


def bbox_of_points(xs: Sequence[float], ys: Sequence[float]) -> list[float]:
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
