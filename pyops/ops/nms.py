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
    """Non-maximum suppression. It replaces `torchvision.ops.nms`.

    Boxes are visited from the highest score down. A box is kept unless its IoU with a box that was
    already kept is above the threshold. On CUDA the call waits for the stream once.

    Args:
        boxes: `[K, 4]` rows of (x1, y1, x2, y2).
        scores: Each box's score, `[K]`. Of equal scores the first ranks higher. NaN ranks highest.
        iou_threshold: The IoU above which a box is suppressed.
        max_output: The most boxes to keep. By default there is no limit.

    Returns:
        The int64 indices of the kept boxes, from the highest score down.

    Raises:
        ValueError: If `iou_threshold` is NaN, or `max_output` is negative.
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
    """Non-maximum suppression within each class. It replaces `torchvision.ops.batched_nms`.

    It keeps the boxes that [`pyops.nms`][] would keep from each class alone.

    Args:
        boxes: `[K, 4]` rows of (x1, y1, x2, y2).
        scores: Each box's score, `[K]`.
        idxs: Each box's class, `[K]`. The classes may have any type and any values.
        iou_threshold: The IoU above which a box is suppressed.
        max_output: The most boxes to keep, over all classes together.

    Returns:
        The int64 indices of the kept boxes of all classes, from the highest score down.

    Raises:
        ValueError: If `iou_threshold` is NaN, or `max_output` is negative.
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
    """Non-maximum suppression of rotated boxes. It stores no table of IoUs.

    Args:
        boxes: `[K, 5]` rows of (centre x, centre y, width, height, angle in radians).
        scores: Each box's score, `[K]`. They are ranked as in [`pyops.nms`][].
        iou_threshold: The IoU above which a box is suppressed.
        idxs: Each box's class, `[K]`. If given, only boxes of one class suppress each other.
        overlap: The kind of IoU, `"exact"` or `"probiou"`, as in [`pyops.box_iou_rotated`][].
        greedy: Whether only the kept boxes suppress others. If False, suppressed boxes do so too,
            which is Fast NMS.
        max_output: The most boxes to keep, over all classes together.

    Returns:
        The int64 indices of the kept boxes, from the highest score down.

    Raises:
        ValueError: If `iou_threshold` is NaN, or `max_output` is negative.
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
