"""Non-maximum suppression."""

from typing import Any

import torch
from torch import Tensor

from pyops.ops import _onnx
from pyops.ops._arguments import constant
from pyops.ops._batching import sample_by_sample
from pyops.ops._operator import Operator
from pyops.ops._tracing import fx_leaf
from pyops.ops.rotated_iou import Overlap


@fx_leaf
def nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, *, max_output: int | None = None
) -> Tensor:
    """Keeps each box unless a kept box of a higher score has an IoU with it above the threshold.

    Args:
        boxes: [K, 4] rows of (x1, y1, x2, y2).
        scores: [K]. Of equal scores the first is the higher, and NaN is the highest.
        max_output: stop once this many are kept.

    Returns:
        The kept boxes' int64 indices, best first. On CUDA it waits for the stream once.
    """
    return _suppress("nms", boxes, scores, None, iou_threshold, max_output)


@fx_leaf
def batched_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    iou_threshold: float,
    *,
    max_output: int | None = None,
) -> Tensor:
    """`nms` in which only boxes of the same class suppress each other.

    Args:
        idxs: [K] classes, of any type and value.
        max_output: for all classes together.
    """
    op = "batched_nms"
    return _suppress(op, boxes, scores, constant(op, "idxs", idxs), iou_threshold, max_output)


@fx_leaf
def nms_rotated(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    idxs: Tensor | None = None,
    overlap: Overlap = "exact",
    greedy: bool = True,
    max_output: int | None = None,
) -> Tensor:
    """`nms` of rotated boxes, by the IoU that `box_iou_rotated` gives.

    Args:
        boxes: [K, 5] rows of (centre x, centre y, width, height, angle in radians).
        idxs: [K] classes. With them, only boxes of the same class suppress each other.
        greedy: if False, a suppressed box still suppresses others (Fast NMS, as in Ultralytics).
    """
    op = "nms_rotated"
    boxes, scores = constant(op, "boxes", boxes), constant(op, "scores", scores)
    if idxs is not None:
        idxs = constant(op, "idxs", idxs)
    return _nms_rotated(boxes, scores, idxs, iou_threshold, overlap, greedy, max_output)


def _suppress(op: str, boxes: Tensor, scores: Tensor, *rest: Any) -> Tensor:
    function = _onnx.nms if _onnx.is_exporting() else _nms
    return function(constant(op, "boxes", boxes), constant(op, "scores", scores), *rest)


def _fake(boxes: Tensor, *rest: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


_TAGS = torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe
_nms = Operator(
    "nms(Tensor boxes, Tensor scores, Tensor? idxs, float iou_threshold, SymInt? max_output) "
    "-> Tensor",
    _fake,
    batching=sample_by_sample,
    tags=_TAGS,
)
_nms_rotated = Operator(
    "nms_rotated(Tensor boxes, Tensor scores, Tensor? idxs, float iou_threshold, str overlap, "
    "bool greedy, SymInt? max_output) -> Tensor",
    _fake,
    batching=sample_by_sample,
    tags=_TAGS,
)
