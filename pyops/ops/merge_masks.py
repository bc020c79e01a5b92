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
    """The result of `merge_masks`, which describes each field."""

    indices: Tensor
    inside: Tensor
    areas: Tensor
    won_areas: Tensor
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
    """Gives each pixel to the mask with the highest `score * activation(resized mask)`.

    This is how panoptic heads combine their masks. The masks are resized as in
    [`pyops.resize_masks`][], and never stored at that size. As in `torch.argmax`, the first of
    equals wins, and NaN ranks highest.

    Args:
        masks: Logits or probabilities, `[..., N, h, w]`. The N masks of an image compete.
        scores: Each mask's score, `[..., N]`.
        image_size: The (H, W) of the result.
        threshold: A pixel is inside a mask if its resized value is above this, before the
            activation.
        activation: `"sigmoid"` for logits, or `"identity"` for probabilities. `"step"` is 1 above
            the threshold and 0 elsewhere, so it paints the masks with the highest score on top.
        padded_size: The size of the model's padded input, as in `resize_masks`.
        input_size: The size of the image within that input.
        input_offset: The (top, left) of the image within that input.

    Returns:
        A named tuple of tensors.

        - `indices`: the mask that won each pixel, int64 `[..., H, W]`. It is -1 if N is 0.
        - `inside`: whether the pixel is inside the mask that won it, bool `[..., H, W]`.
        - `areas`: how many pixels are inside each mask, int64 `[..., N]`.
        - `won_areas`: how many pixels each mask won, int64 `[..., N]`.
        - `won_inside_areas`: how many of the pixels that it won are inside it, int64 `[..., N]`.

    Raises:
        ValueError: If there is not one score for each mask, or as `resize_masks` does.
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
