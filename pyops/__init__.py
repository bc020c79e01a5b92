"""Fast, deterministic CUDA and CPU kernels for detection and segmentation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyops import nn
from pyops.coco import to_coco
from pyops.ops.binary_cross_entropy import binary_cross_entropy
from pyops.ops.check import check
from pyops.ops.confusion_matrix import confusion_matrix, iou, upsample_argmax
from pyops.ops.cross_entropy import cross_entropy, upsample_cross_entropy
from pyops.ops.decode_rle import decode_rle
from pyops.ops.deformable_attention import deformable_attention
from pyops.ops.dice_loss import dice_loss
from pyops.ops.heatmaps import decode_heatmaps, heatmap_peaks, heatmaps_to_keypoints, soft_argmax
from pyops.ops.keypoints import keypoints_to_heatmap, keypoints_to_image, render_heatmaps
from pyops.ops.mask_iou import mask_iou
from pyops.ops.mask_statistics import mask_statistics
from pyops.ops.masks_to_boxes import masks_to_boxes
from pyops.ops.merge_masks import merge_masks
from pyops.ops.nms import batched_nms, nms, nms_rotated
from pyops.ops.paste_masks import paste_masks
from pyops.ops.resize_masks import resize_masks
from pyops.ops.rle import encode_rle, paste_masks_rle, resize_masks_rle
from pyops.ops.roi_align import multiscale_roi_align, roi_align
from pyops.ops.roi_pool import roi_pool
from pyops.ops.rotated_iou import box_iou_rotated
from pyops.patching import patch, unpatch

if TYPE_CHECKING:
    from pyops import cupy as cupy
    from pyops import metrics as metrics
    from pyops import models as models

__version__ = "0.1.0"

__all__ = [
    "batched_nms",
    "binary_cross_entropy",
    "box_iou_rotated",
    "check",
    "confusion_matrix",
    "cross_entropy",
    "decode_heatmaps",
    "decode_rle",
    "deformable_attention",
    "dice_loss",
    "encode_rle",
    "heatmap_peaks",
    "heatmaps_to_keypoints",
    "iou",
    "keypoints_to_heatmap",
    "keypoints_to_image",
    "mask_iou",
    "mask_statistics",
    "masks_to_boxes",
    "merge_masks",
    "multiscale_roi_align",
    "nms",
    "nms_rotated",
    "nn",
    "paste_masks",
    "paste_masks_rle",
    "patch",
    "render_heatmaps",
    "resize_masks",
    "resize_masks_rle",
    "roi_align",
    "roi_pool",
    "soft_argmax",
    "to_coco",
    "unpatch",
    "upsample_argmax",
    "upsample_cross_entropy",
]


def __getattr__(name: str) -> Any:
    if name in ("cupy", "metrics", "models"):  # Only on demand, because they import much more.
        return import_module(f"pyops.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
