"""Resizing whole-image mask logits to the image, and thresholding them."""

from typing import Any

import torch
from torch import Tensor

from pyops.ops._arguments import Size
from pyops.ops._batching import along_first_axis
from pyops.ops._operator import Operator
from pyops.ops._resize_sizes import (
    RESIZE_SCHEMA,
    as_batch,
    mask_logits,
    per_mask,
    resize_arguments,
)
from pyops.ops._tracing import fx_leaf


@fx_leaf
def resize_masks(
    masks: Tensor,
    image_size: Size,
    threshold: float = 0.0,
    *,
    boxes: Tensor | None = None,
    padded_size: Size | None = None,
    input_size: Size | None = None,
    input_offset: Size | None = None,
) -> Tensor:
    """Resizes mask logits bilinearly and thresholds them, without storing the resized logits.

    Without `padded_size` this is one resize, as in SAM 2. With it there are three steps, as in SAM:
    a resize to `padded_size`, a crop to `input_size`, and a resize to `image_size`.

    Args:
        masks: logits, [..., h, w], with at least three dimensions.
        image_size: (H, W).
        threshold: a pixel is set if its logit is above this.
        boxes: [..., 4], in the result's pixels. A mask is cut to x1 <= x < x2 and y1 <= y < y2.
        padded_size: the (height, width) of the model's input, which the masks cover.
        input_size: the part of that which the image fills.
        input_offset: the (top, left) of that part, in a letterbox. By default it is (0, 0).

    Returns:
        bool [..., H, W].
    """
    op = "resize_masks"
    masks = mask_logits(op, masks)
    resize = resize_arguments(op, image_size, threshold, padded_size, input_size, input_offset)
    if boxes is None:
        images = _resize_masks(as_batch(masks), *resize)
    else:
        images = _resize_in_boxes(as_batch(masks), per_mask(op, "boxes", boxes, masks, 4), *resize)
    return images if masks.dim() == 4 else images.view(*masks.shape[:-2], *resize[:2])


def _fake(masks: Tensor, height: int, width: int, *options: Any) -> Tensor:
    return masks.new_empty((*masks.shape[:2], height, width), dtype=torch.bool)


_resize_masks = Operator(
    f"resize_masks(Tensor masks, {RESIZE_SCHEMA}) -> Tensor",
    _fake,
    batching=along_first_axis("masks"),
)
_resize_in_boxes = Operator(
    f"resize_masks_in_boxes(Tensor masks, Tensor boxes, {RESIZE_SCHEMA}) -> Tensor",
    lambda masks, boxes, *sizes: _fake(masks, *sizes),
    batching=along_first_axis("masks", "boxes"),
)
