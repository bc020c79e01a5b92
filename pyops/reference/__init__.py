"""The ops in plain torch, to read, to test against, and to time beside the kernels.

They share no code with the kernels. They compute in the type of their first argument, and check
nothing: they expect valid arguments and finite boxes. Sizes must be (height, width) pairs, and
pooled boxes must be one `[K, 5]` tensor.
"""

from pyops.reference.deformable_attention import deformable_attention
from pyops.reference.dense_masks import decode_rle, masks_to_boxes
from pyops.reference.heatmaps import decode_heatmaps, heatmap_peaks, largest_pixels, soft_argmax
from pyops.reference.losses import binary_cross_entropy, dice_loss
from pyops.reference.mask_iou import mask_iou
from pyops.reference.paste_masks import paste_masks
from pyops.reference.resize_masks import (
    box_masks,
    mask_statistics,
    merge_masks,
    resize_masks,
    resized_logits,
)
from pyops.reference.roi_align import multiscale_roi_align, roi_align
from pyops.reference.rotated import box_iou_rotated, nms_rotated
from pyops.reference.segmentation import (
    confusion_matrix,
    cross_entropy,
    upsample,
    upsample_cross_entropy,
)

__all__ = [
    "binary_cross_entropy",
    "box_iou_rotated",
    "box_masks",
    "confusion_matrix",
    "cross_entropy",
    "decode_heatmaps",
    "decode_rle",
    "deformable_attention",
    "dice_loss",
    "heatmap_peaks",
    "largest_pixels",
    "mask_iou",
    "mask_statistics",
    "masks_to_boxes",
    "merge_masks",
    "multiscale_roi_align",
    "nms_rotated",
    "paste_masks",
    "resize_masks",
    "resized_logits",
    "roi_align",
    "soft_argmax",
    "upsample",
    "upsample_cross_entropy",
]
