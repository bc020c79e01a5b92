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
    """Each has the masks' leading dimensions. An empty mask has zeros."""

    #: int64: how many pixels are set.
    areas: Tensor
    #: float32 [..., 4]: the first and last column and row that are set, as (x1, y1, x2, y2).
    boxes: Tensor
    #: The mean sigmoid of the pixels that are set.
    mean_scores: Tensor
    #: SAM's stability score: the area at a higher threshold over the area at a lower one.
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
    """The area, box, mean score and stability of each mask that `resize_masks` would give.

    The thresholds for stability are `stability_offset` above and below `threshold`. The other
    arguments are those of `resize_masks`.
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
