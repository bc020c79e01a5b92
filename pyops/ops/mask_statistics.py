"""Measuring whole-image masks at the image's size, without making them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyops.ops._arguments import Size, sum_dtype
from pyops.ops._batching import along_first_axis
from pyops.ops._operator import Operator
from pyops.ops._resize_sizes import (
    RESIZE_SCHEMA,
    as_batch,
    mask_logits,
    resize_arguments,
)
from pyops.ops._torch import exportable
from pyops.ops._tracing import fx_leaf


@exportable
class MaskStatistics(NamedTuple):
    """The result of `mask_statistics`, which describes each field."""

    areas: Tensor
    boxes: Tensor
    mean_scores: Tensor
    stability: Tensor


@fx_leaf
def mask_statistics(
    masks: Tensor,
    image_size: Size,
    threshold: float = 0.0,
    *,
    stability_offset: float = 1.0,
    padded_size: Size | None = None,
    input_size: Size | None = None,
    input_offset: Size | None = None,
) -> MaskStatistics:
    """Measures the masks that [`pyops.resize_masks`][] would give, without making them.

    Args:
        masks: Logits, `[..., h, w]`, with at least three dimensions.
        image_size: The (H, W) at which the masks are measured.
        threshold: A pixel is set if its resized logit is above this.
        stability_offset: How far the two thresholds of the stability score are from `threshold`.
        padded_size: The size of the model's padded input, as in `resize_masks`.
        input_size: The size of the image within that input.
        input_offset: The (top, left) of the image within that input.

    Returns:
        A named tuple of tensors that have the masks' leading dimensions. An empty mask has zeros in
        all four. The two scores are float32, or float64 for float64 masks.

        - `areas`: the number of set pixels, int64.
        - `boxes`: the first and last set column and row, as float32 (x1, y1, x2, y2), `[..., 4]`.
        - `mean_scores`: the mean sigmoid of the set pixels. This is Mask2Former's mask score.
        - `stability`: the area above `threshold + stability_offset`, divided by the area above
          `threshold - stability_offset`. This is SAM's stability score.

    Raises:
        ValueError: If `stability_offset` is negative or not finite, or as `resize_masks` does.
    """
    op = "mask_statistics"
    masks = mask_logits(op, masks)
    resize = resize_arguments(op, image_size, threshold, padded_size, input_size, input_offset)
    areas, boxes, mean_scores, stability = _mask_statistics(
        as_batch(masks), stability_offset, *resize
    )
    shape = masks.shape[:-2]
    return MaskStatistics(
        areas.view(shape), boxes.view(*shape, 4), mean_scores.view(shape), stability.view(shape)
    )


def _fake(masks: Tensor, *options: Any) -> tuple[Tensor, ...]:
    shape = masks.shape[:2]
    return (
        masks.new_empty(shape, dtype=torch.int64),
        masks.new_empty((*shape, 4), dtype=torch.float32),
        masks.new_empty(shape, dtype=sum_dtype(masks)),
        masks.new_empty(shape, dtype=sum_dtype(masks)),
    )


_mask_statistics = Operator(
    f"mask_statistics(Tensor masks, float stability_offset, {RESIZE_SCHEMA}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _fake,
    batching=along_first_axis("masks"),
)
