"""Fast, deterministic CUDA and CPU kernels for detection and segmentation."""

from importlib import import_module
from typing import Any

from pyops import nn
from pyops.ops.check import check
from pyops.ops.confusion_matrix import confusion_matrix, iou, upsample_argmax
from pyops.ops.cross_entropy import cross_entropy, upsample_cross_entropy
from pyops.ops.heatmaps import decode_heatmaps, heatmap_peaks, heatmaps_to_keypoints, soft_argmax
from pyops.ops.keypoints import keypoints_to_heatmap, keypoints_to_image, render_heatmaps
from pyops.ops.paste_masks import paste_masks
from pyops.ops.roi_align import multiscale_roi_align, roi_align
from pyops.patching import patch, unpatch

__version__ = "0.1.0"

__all__ = [
    "check",
    "confusion_matrix",
    "cross_entropy",
    "decode_heatmaps",
    "heatmap_peaks",
    "heatmaps_to_keypoints",
    "iou",
    "keypoints_to_heatmap",
    "keypoints_to_image",
    "multiscale_roi_align",
    "nn",
    "paste_masks",
    "patch",
    "render_heatmaps",
    "roi_align",
    "soft_argmax",
    "unpatch",
    "upsample_argmax",
    "upsample_cross_entropy",
]


def __getattr__(name: str) -> Any:
    if name == "metrics":  # Only on demand, because it imports torchmetrics.
        return import_module("pyops.metrics")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
