"""Resizing whole-image mask logits to the image, and thresholding them."""

import math

import torch
from torch import Tensor

from pyops.ops._arguments import Size, constant, describe, pair
from pyops.ops._batching import along_first_axis
from pyops.ops._operator import Operator
from pyops.ops._tracing import fx_leaf


@fx_leaf
def resize_masks(
    masks: Tensor,
    image_size: Size,
    threshold: float = 0.0,
    *,
    padded_size: Size | None = None,
    input_size: Size | None = None,
) -> Tensor:
    """Resizes mask logits bilinearly and thresholds them, without storing the resized logits.

    Without the keywords this is one resize, as in SAM 2. With both it is SAM's three steps: a
    resize to `padded_size`, a crop to the top-left `input_size`, and a resize to `image_size`.

    Args:
        masks: logits, [..., h, w], with at least three dimensions.
        image_size: (H, W).
        threshold: a pixel is set if its logit is above this.
        padded_size: the (height, width) of the model's input, which the masks cover.
        input_size: the part of that which the image fills.

    Returns:
        bool [..., H, W].
    """
    op = "resize_masks"
    masks = constant(op, "masks", masks)
    if masks.dim() < 3:
        raise ValueError(
            f"{op}: masks must have shape [..., h, w] with at least 3 dimensions, "
            f"got {list(masks.shape)}"
        )
    if (padded_size is None) != (input_size is None):
        raise ValueError(
            f"{op}: padded_size and input_size must be given together, "
            f"got {describe(padded_size)} and {describe(input_size)}"
        )
    size = padded = kept = pair(op, "image_size", image_size)
    if padded_size is not None:
        padded, kept = pair(op, "padded_size", padded_size), pair(op, "input_size", input_size)
    if masks.dim() == 4:
        return _resize_masks(masks, *size, threshold, *padded, *kept)
    batch = masks.reshape(math.prod(masks.shape[:-3]), *masks.shape[-3:])
    return _resize_masks(batch, *size, threshold, *padded, *kept).view(*masks.shape[:-2], *size)


def _fake(masks: Tensor, height: int, width: int, *options: float) -> Tensor:
    return masks.new_empty((*masks.shape[:2], height, width), dtype=torch.bool)


_resize_masks = Operator(
    "resize_masks(Tensor masks, SymInt height, SymInt width, float threshold, "
    "SymInt padded_height, SymInt padded_width, SymInt input_height, SymInt input_width) -> Tensor",
    _fake,
    batching=along_first_axis("masks"),
)
