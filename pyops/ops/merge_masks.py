"""Giving each pixel to one of many whole-image masks, as panoptic heads do."""

from typing import Any, Literal, NamedTuple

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
from pyops.ops._torch import exportable
from pyops.ops._tracing import fx_leaf

Activation = Literal["sigmoid", "identity", "step"]


@exportable
class MergedMasks(NamedTuple):
    #: int64 [..., H, W]: the mask that won each pixel, or -1 if there are no masks.
    indices: Tensor
    #: bool [..., H, W]: whether that mask is above the threshold there.
    inside: Tensor
    #: int64 [..., N]: how many pixels of each mask are above the threshold.
    areas: Tensor
    #: int64 [..., N]: how many pixels each mask won.
    won_areas: Tensor
    #: int64 [..., N]: how many of those are above the threshold.
    won_inside_areas: Tensor


@fx_leaf
def merge_masks(
    masks: Tensor,
    scores: Tensor,
    image_size: Size,
    threshold: float = 0.0,
    *,
    activation: Activation = "sigmoid",
    padded_size: Size | None = None,
    input_size: Size | None = None,
    input_offset: Size | None = None,
) -> MergedMasks:
    """For each pixel, the mask with the highest `score * activation(resized mask)`.

    The first of equals wins. The sizes are those of `resize_masks`.

    Args:
        masks: [..., N, h, w]. The N masks of an image compete.
        scores: [..., N].
        image_size: (H, W).
        threshold: a pixel is inside a mask whose resized value is above this, before activation.
        activation: "sigmoid" for logits; "identity" for probabilities; or "step", which is 1 above
            the threshold and else 0, and so paints the masks with the highest score on top.
    """
    op = "merge_masks"
    masks = mask_logits(op, masks)
    scores = per_mask(op, "scores", scores, masks)
    resize = resize_arguments(op, image_size, threshold, padded_size, input_size, input_offset)
    indices, inside, areas = _merge_masks(as_batch(masks), scores, activation, *resize)
    image_shape = (*masks.shape[:-3], *resize[:2])
    return MergedMasks(
        indices.view(image_shape),
        inside.view(image_shape),
        *[kind.view(masks.shape[:-2]) for kind in areas.unbind(1)],
    )


def _fake(
    masks: Tensor, scores: Tensor, activation: str, height: int, width: int, *options: Any
) -> tuple[Tensor, ...]:
    images, count = masks.shape[:2]
    return (
        masks.new_empty((images, height, width), dtype=torch.int64),
        masks.new_empty((images, height, width), dtype=torch.bool),
        masks.new_empty((images, 3, count), dtype=torch.int64),
    )


_merge_masks = Operator(
    f"merge_masks(Tensor masks, Tensor scores, str activation, {RESIZE_SCHEMA}) "
    "-> (Tensor, Tensor, Tensor)",
    _fake,
    batching=along_first_axis("masks", "scores"),
)
