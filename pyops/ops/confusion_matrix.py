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
    """Finds each pixel's class in logits that are resized bilinearly, without storing them.

    As in `torch.argmax`, the first of equal logits wins, and NaN ranks highest.

    Args:
        input: Logits, `[N, C, h, w]`. One channel stands for two classes: a pixel is of class 1
            where its logit is above 0 or NaN.
        size: The (H, W) of the result.
        align_corners: How the logits are resized, as in `torch.nn.functional.interpolate`.

    Returns:
        Class indices, int64 `[N, H, W]`.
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
    """Counts how many pixels of each true class are predicted as each class.

    Args:
        prediction: Integer labels of the target's size, or floating logits, `[N, C, *spatial]`.
            Logits become labels as in [`pyops.upsample_argmax`][], so `[N, C, h, w]` may have any
            height and width. A volume's logits must have the target's size.
        target: True labels, `[N, *spatial]` or `[N, 1, *spatial]`, of any integer type.
        num_classes: The number of classes. It is 2 for logits of one channel.
        ignore_index: Pixels with this target are not counted.
        align_corners: How logits are resized, as in `torch.nn.functional.interpolate`.
        out: A matrix to add the counts to, in place. If the call raises, it is unchanged.

    Returns:
        Exact counts, int64 `[num_classes, num_classes]`, with a row for each true class and a
        column for each predicted one. If `out` is given, it is returned.

    Raises:
        ValueError: If a label is outside `[0, num_classes)` at a pixel that is not ignored. On CUDA
            a later call raises this.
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
    """Computes each class's intersection over union from a confusion matrix.

    Args:
        matrix: Counts, `[C, C]`, such as the result of [`pyops.confusion_matrix`][].

    Returns:
        The IoUs, `[C]`, in float32 unless `matrix` is float64. A class that is in neither the
        targets nor the predictions gets NaN, so `iou(matrix).nanmean()` is the mean IoU.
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
