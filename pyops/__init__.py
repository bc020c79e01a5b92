"""Fast, deterministic CUDA and CPU kernels for detection and segmentation."""

from pyops import nn
from pyops.ops.check import check
from pyops.ops.paste_masks import paste_masks
from pyops.ops.roi_align import multiscale_roi_align, roi_align
from pyops.patching import patch, unpatch

__version__ = "0.1.0"

__all__ = [
    "check",
    "multiscale_roi_align",
    "nn",
    "paste_masks",
    "patch",
    "roi_align",
    "unpatch",
]
