"""Generated calls of the ops on rotated boxes."""

import torch

import pyops
from pyops import reference
from pyops.reference.rotated import suppress
from tests.fuzz.compare import assert_agrees
from tests.helpers import INTEGERS, assert_same


def _boxes(source, count):
    """[count, 5], and the rows that are neither huge nor without area."""
    corners, wild = source.boxes(count, 30, 30)
    angles = source.values(count, 1, scale=3, dtype=corners.dtype)
    boxes = torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2], angles], dim=1)
    return boxes, ~wild & (boxes[:, 2:4] > 0).all(1) & (angles[:, 0].abs() < 100)


def box_iou_rotated(source):
    counts = [count * source.chance(0.97) for count in source.sides(2, room=min(source.room, 3000))]
    (a, rows), (b, columns) = [_boxes(source, count) for count in counts]
    overlap = source.one_of("exact", "probiou")
    iou = pyops.box_iou_rotated(source.place(a), source.place(b), overlap=overlap).cpu()
    assert iou[~a.isfinite().all(1)].isnan().all()
    assert iou[:, ~b.isfinite().all(1)].isnan().all()
    assert not ((iou < 0) | (iou > 1)).any()
    expected = reference.box_iou_rotated(a[rows].double(), b[columns], overlap=overlap)
    # Squared, ProbIoU's distance is as well conditioned as the exact overlap.
    assert_agrees((1 - iou[rows][:, columns]) ** 2, (1 - expected) ** 2, magnitude=1)


def nms_rotated(source):
    count = source.sides(1, room=300)[0] * source.chance(0.97)
    boxes, scores = _boxes(source, count)[0], source.values(count, scale=3)
    classes = torch.randint(source.one_of(1, 1, 3, 40), (count,))
    idxs = classes.to(source.one_of(*INTEGERS, torch.float32)) if classes.any() else None
    threshold, max_output = source.one_of(-1, 0, 0.25, 0.7, 1), source.one_of(None, 0, 5, 2**62)
    overlap, greedy = source.one_of("exact", "probiou"), source.chance(0.5)
    kept = pyops.nms_rotated(
        source.place(boxes),
        source.place(scores),
        threshold,
        idxs=source.place(idxs),
        overlap=overlap,
        greedy=greedy,
        max_output=max_output,
    )
    iou = pyops.box_iou_rotated(*source.backend(boxes, boxes), overlap=overlap).cpu()
    overlapping = (iou.double() > threshold) & (classes[:, None] == classes)
    assert_same(kept.cpu(), suppress(overlapping, scores.double(), greedy)[:max_output])


CALLS = (box_iou_rotated, nms_rotated)
