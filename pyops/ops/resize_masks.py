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
    """Resizes whole-image mask logits and thresholds them, without storing the resized logits.

    By default there is one bilinear resize, as in SAM 2. With `padded_size` and `input_size` there
    are three steps, as in SAM: resize to `padded_size`, crop to `input_size`, and resize to
    `image_size`.

    Args:
        masks: Logits, `[..., h, w]`, with at least three dimensions.
        image_size: The (H, W) of the result.
        threshold: A pixel is set if its resized logit is above this.
        boxes: A box for each mask, `[..., 4]`, as (x1, y1, x2, y2) in the result's pixels. A pixel
            can then be set only if `x1 <= x < x2` and `y1 <= y < y2`.
        padded_size: The (height, width) of the model's padded input, which the masks cover.
        input_size: The (height, width) of the part of that input which the image fills.
        input_offset: The (top, left) of that part, for a letterbox. The default is (0, 0).

    Returns:
        Bool masks, `[..., H, W]`.

    Raises:
        ValueError: If only one of `padded_size` and `input_size` is given, or `input_offset` is
            given without them. Also if the crop does not lie within `padded_size`, or `threshold`
            is not finite.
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
