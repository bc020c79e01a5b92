"""Semantic segmentation scores from one exact confusion matrix."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyops.metrics._base import BaseMetric
from pyops.ops._arguments import tensor
from pyops.ops.check import check
from pyops.ops.confusion_matrix import confusion_counts, iou


class Scores(NamedTuple):
    mean_iou: Tensor
    mean_dice: Tensor
    pixel_accuracy: Tensor
    #: [C] each, and NaN for a class that is absent or ignored.
    iou: Tensor
    dice: Tensor
    #: [C, C] int64, whose rows are targets.
    matrix: Tensor


class MeanIoU(BaseMetric):
    """Mean intersection over union, over all the pixels seen. `update` never waits for a GPU.

    A class that is in neither the targets nor the predictions is absent: its scores are NaN, and
    the means leave it out. So is the class `ignore_index`, though predicting it is a miss. A class
    that is only predicted scores 0. With no pixels at all, the means and the accuracy are 0.

    Args:
        ignore_index, align_corners: as for `pyops.confusion_matrix`.
        kwargs: those of `torchmetrics.Metric`.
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
        """Adds a batch. `preds` is labels, or logits at the target's size or any other.

        For two classes the logits may have one channel, which is cut at 0.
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
        """The mean IoU."""
        return self._checked_scores().mean_iou

    def scores(self) -> Scores:
        """Everything that the matrix gives. As for `compute`, every rank must call it."""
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
