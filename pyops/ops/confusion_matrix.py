"""Predicted classes, their confusion matrix, and its IoU."""

from typing import Any

import torch
from torch import Tensor

from pyops.ops._arguments import (
    Size,
    constant,
    describe,
    pair,
    sum_dtype,
    tensor,
    without_channel_axis,
)
from pyops.ops._batching import along_first_axis, sample_by_sample
from pyops.ops._operator import Operator
from pyops.ops._tracing import fx_leaf


@fx_leaf
def upsample_argmax(input: Tensor, size: Size, *, align_corners: bool = False) -> Tensor:
    """Each pixel's class under logits resized bilinearly to `size`, which are never stored.

    As for `torch.argmax`, the first of equal logits wins, and NaN is larger than any number.

    Args:
        input: logits, [N, C, h, w]. One channel gives class 1 where it is above 0.
        size: (H, W).
        align_corners: as for `torch.nn.functional.interpolate`.

    Returns:
        [N, H, W], int64.
    """
    op = "upsample_argmax"
    return _upsample_argmax(constant(op, "input", input), *pair(op, "size", size), align_corners)


@fx_leaf
def confusion_matrix(
    prediction: Tensor,
    target: Tensor,
    num_classes: int,
    *,
    ignore_index: int | None = None,
    align_corners: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Counts the pixels of each true class (rows) that are predicted as each class (columns).

    Args:
        prediction: integer labels of `target`'s shape, or floating logits, [N, C, *spatial].
            Logits of another height and width are resized as `upsample_argmax` does. One channel
            is for two classes, and is cut at 0.
        target: [N, *spatial] or [N, 1, *spatial] labels of any integer type.
        ignore_index: the target of pixels that are not counted.
        out: a matrix to add the counts to. If the call raises, it is unchanged.

    Returns:
        [num_classes, num_classes], int64: `out` if it is given.
    """
    counts = confusion_counts(prediction, target, num_classes, ignore_index, align_corners)
    matrix = counts[:-1].view(num_classes, num_classes)
    if out is None:
        return matrix
    tensor("confusion_matrix", "out", out)
    if (out.shape, out.dtype, out.device) != (matrix.shape, matrix.dtype, matrix.device):
        raise ValueError(
            f"confusion_matrix: out must be {describe(matrix)} on {matrix.device}, "
            f"got {describe(out)} on {out.device}"
        )
    return out.add_(matrix)


def confusion_counts(
    prediction: Tensor, target: Tensor, num_classes: int, ignore_index: int | None, align: bool
) -> Tensor:
    """The flattened matrix, then the number of pixels that CUDA skipped for a wrong label."""
    op = "confusion_matrix"
    prediction, target = constant(op, "prediction", prediction), tensor(op, "target", target)
    if prediction.is_floating_point():
        target = without_channel_axis(target, prediction.dim() - 1)
    else:
        target = without_channel_axis(target, prediction.dim())
        prediction = without_channel_axis(prediction, target.dim())
    return _counts(prediction, target, num_classes, ignore_index, align)


@fx_leaf
def iou(matrix: Tensor) -> Tensor:
    """Each class's intersection over union, from a [C, C] confusion matrix.

    Returns:
        [C], float32 unless `matrix` is float64. It is NaN for a class that is in neither the
        targets nor the predictions, so `iou(matrix).nanmean()` is the mean IoU.
    """
    if tensor("iou", "matrix", matrix).dim() != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"iou: matrix must have shape [C, C], got {describe(matrix)}")
    counts = matrix.double()
    hits = counts.diagonal()
    return (hits / (counts.sum(0) + counts.sum(1) - hits)).to(sum_dtype(matrix))


def _fake_argmax(input: Tensor, height: int, width: int, align_corners: bool) -> Tensor:
    return input.new_empty((input.shape[0], height, width), dtype=torch.int64)


def _fake_counts(prediction: Tensor, target: Tensor, num_classes: int, *options: Any) -> Tensor:
    return prediction.new_empty(num_classes * num_classes + 1, dtype=torch.int64)


_upsample_argmax = Operator(
    "upsample_argmax(Tensor input, SymInt height, SymInt width, bool align_corners) -> Tensor",
    _fake_argmax,
    batching=along_first_axis("input"),
)
_counts = Operator(
    "confusion_counts(Tensor prediction, Tensor target, SymInt num_classes, int? ignore_index, "
    "bool align_corners) -> Tensor",
    _fake_counts,
    batching=sample_by_sample,
)
