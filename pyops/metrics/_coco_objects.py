"""Annotations and result records in the form that hotcoco scores: one shape, and its area.

COCO's own tools choose every result's area by the fields of the file's first record, and prefer
a box to a mask. Here each object is measured by itself, and by the shape that is being scored.
"""

from typing import Any

import hotcoco

from pyops.data.coco import Record
from pyops.metrics.keypoints import oks_area

Size = tuple[int, int]


def _as_rle(segmentation: Any, size: Size) -> Any:
    if isinstance(segmentation, dict):
        return segmentation
    # A polygon of fewer than three points covers nothing.
    if polygons := [polygon for polygon in segmentation if len(polygon) >= 6]:
        return hotcoco.mask.merge(hotcoco.mask.frPyObjects(polygons, *size))
    return {"size": list(size), "counts": [size[0] * size[1]]}


def _box_around(points: list[tuple[float, float]]) -> list[float]:
    xs, ys = zip(*points or [(0, 0)], strict=True)
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def _shape_and_area(record: Record, iou_type: str, size: Size) -> Record:
    """A mask's area is its number of pixels, and any other area is a box's."""
    if iou_type == "segm":
        rle = _as_rle(record["segmentation"], size)
        return {"segmentation": rle, "area": float(hotcoco.mask.area(rle))}
    box = record.get("bbox")
    if iou_type == "keypoints":
        keypoints = record["keypoints"]
        box = box or _box_around(list(zip(keypoints[0::3], keypoints[1::3], strict=True)))
        return {"keypoints": keypoints, "bbox": box, "area": box[2] * box[3]}
    if box:
        return {"bbox": box, "area": box[2] * box[3]}
    mask = _shape_and_area(record, "segm", size)
    return {"bbox": hotcoco.mask.toBbox(mask["segmentation"]).tolist(), "area": mask["area"]}


def detection(record: Record, iou_type: str, size: Size) -> Record:
    """A result record. Any "area" that it has is passed over, as COCO's tools do."""
    labels = {"category_id": record["category_id"], "score": record["score"], "iscrowd": 0}
    return labels | _shape_and_area(record, iou_type, size)


def true_object(annotation: Record, iou_type: str, size: Size, num_keypoints: int) -> Record:
    """An annotation. It keeps its "area", unless that is missing or a placeholder of 0."""
    labels = {"category_id": annotation["category_id"], "iscrowd": annotation.get("iscrowd") or 0}
    area = annotation.get("area") or 0
    if iou_type == "keypoints":
        keypoints = annotation.get("keypoints") or [0] * (3 * num_keypoints)
        triples = zip(keypoints[0::3], keypoints[1::3], keypoints[2::3], strict=True)
        labelled = [(x, y) for x, y, visibility in triples if visibility > 0]
        box = annotation.get("bbox") or _box_around(labelled)
        return labels | {
            "keypoints": keypoints,
            "num_keypoints": annotation.get("num_keypoints", len(labelled)),
            "bbox": box,
            "area": oks_area(area, box[2], box[3]),
        }
    if area <= 0:
        return labels | _shape_and_area(annotation, iou_type, size)
    if iou_type == "segm":  # Hotcoco draws polygons faster than `_as_rle`, and in parallel.
        return labels | {"segmentation": annotation["segmentation"], "area": area}
    return labels | _shape_and_area(annotation, iou_type, size) | {"area": area}
