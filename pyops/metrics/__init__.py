"""Metrics for segmentation, detection, keypoints and depth. Each is a `torchmetrics.Metric`."""

from pyops.metrics.average_precision import AveragePrecision
from pyops.metrics.depth import DepthErrors
from pyops.metrics.keypoints import KeypointAccuracy, keypoint_sigmas
from pyops.metrics.mean_iou import MeanIoU, Scores
from pyops.metrics.panoptic_quality import PanopticQuality

__all__ = [
    "AveragePrecision",
    "DepthErrors",
    "KeypointAccuracy",
    "MeanIoU",
    "PanopticQuality",
    "Scores",
    "keypoint_sigmas",
]
