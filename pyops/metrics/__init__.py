"""Torchmetrics `Metric`s on pyops' kernels."""

from pyops.metrics.mean_iou import MeanIoU, Scores

__all__ = ["MeanIoU", "Scores"]
