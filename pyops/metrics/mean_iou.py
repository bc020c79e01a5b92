"""Semantic segmentation scores from one exact confusion matrix."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyops.metrics._base import BaseMetric
from pyops.ops._arguments import tensor
from pyops.ops.check import check
from pyops.ops.confusion_matrix import confusion_counts, iou


class Scores(NamedTuple):
    """The result of [`pyops.metrics.MeanIoU.scores`][].

    Attributes:
        mean_iou: The mean of `iou` over the classes where it is not NaN.
        mean_dice: The same mean of `dice`.
        pixel_accuracy: The share of the counted pixels that were predicted correctly.
        iou: Each class's IoU, `[C]`. It is NaN for a class that is absent or ignored.
        dice: Each class's Dice score, `[C]`, with NaN for the same classes.
        matrix: The confusion matrix, int64 `[C, C]`, with a row for each true class.
    """

    mean_iou: Tensor
    mean_dice: Tensor
    pixel_accuracy: Tensor
    iou: Tensor
    dice: Tensor
    matrix: Tensor


class MeanIoU(BaseMetric):
    """Mean intersection over union for semantic segmentation, over all the pixels seen.

    Neither `update` nor calling the metric waits for a GPU.

    Args:
        num_classes: The number of classes, C.
        ignore_index: Pixels with this target are not counted. If it is one of the classes, that
            class is left out of the means.
        align_corners: How logits are resized, as in `torch.nn.functional.interpolate`.
        **kwargs: The options of `torchmetrics.Metric`.

    Raises:
        ValueError: If `num_classes` is not from 1 to 32,768.
    """

    higher_is_better = True
    plot_lower_bound, plot_upper_bound = 0.0, 1.0

    #: The flattened matrix, and last the number of pixels skipped for a wrong label.
    counts: Tensor

    def __init__(
        self,
        num_classes: int,
        ignore_index: int | None = None,
        *,
        align_corners: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__((num_classes, ignore_index, align_corners), **kwargs)
        self.num_classes = num_classes
        self.ignore_index = ignore_index
        self.align_corners = align_corners
        # Counting no pixels checks the arguments too.
        nothing = torch.empty(0, dtype=torch.int64, device="cpu")
        zeros = self._count(nothing, nothing).to(self.device)
        self.add_state("counts", zeros, dist_reduce_fx="sum")

    def _count(self, preds: Tensor, target: Tensor) -> Tensor:
        return confusion_counts(
            preds, target, self.num_classes, self.ignore_index, self.align_corners
        )

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Adds a batch.

        Args:
            preds: Labels or logits, as [`pyops.confusion_matrix`][] takes them. Logits may be
                smaller or larger than the target.
            target: True labels, `[N, *spatial]` or `[N, 1, *spatial]`, of any integer type.

        Raises:
            ValueError: If `preds` is not on the metric's device, or a label is out of range. On
                CUDA, a later call raises the error for a label.
        """
        if tensor("MeanIoU", "preds", preds).device != self.counts.device:
            raise ValueError(
                f"MeanIoU: preds must be on {self.counts.device} like the metric, got "
                f"{preds.device}. Move the metric with .to(device)"
            )
        self.counts = self.counts + self._count(preds, target)

    def _compute_batch(self) -> Tensor:
        if self.dist_sync_on_step:
            return super()._compute_batch()
        # Without the check for wrong labels, which would wait for a GPU.
        return self._scores(self.counts).mean_iou

    def compute(self) -> Tensor:
        """Returns the mean IoU so far, as a scalar. It is 0 if no pixel was counted.

        Raises:
            ValueError: On every rank, if a CUDA kernel has met a label out of range on any rank.
        """
        return self._checked_scores().mean_iou

    def scores(self) -> Scores:
        """Returns the mean and per-class IoU and Dice, the accuracy and the confusion matrix.

        Like `compute`, it must be called on every rank, and raises for a label out of range.
        """
        with self.sync_context(dist_sync_fn=self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self._checked_scores()

    def _checked_scores(self) -> Scores:
        if skipped := int(self.counts[-1]):
            check(self.counts.device)  # Names the value, on the rank that met it.
            raise ValueError(
                f"MeanIoU: labels must be in [0, {self.num_classes}), or in the target "
                f"ignore_index, got {skipped} pixels that were not, on this rank or another"
            )
        return self._scores(self.counts)

    def _scores(self, counts: Tensor) -> Scores:
        matrix = counts[:-1].view(self.num_classes, self.num_classes).clone()
        overlap = iou(matrix)
        if self.ignore_index is not None and 0 <= self.ignore_index < self.num_classes:
            overlap[self.ignore_index].fill_(torch.nan)
        dice = 2 * overlap / (1 + overlap)
        accuracy = (matrix.diagonal().sum().double() / matrix.sum()).float()
        return Scores(
            mean_iou=overlap.nanmean().nan_to_num(),
            mean_dice=dice.nanmean().nan_to_num(),
            pixel_accuracy=accuracy.nan_to_num(),
            iou=overlap,
            dice=dice,
            matrix=matrix,
        )
