"""The ops on whole-image mask logits, step by step, as transformers' processors do them."""

import torch
from torch import Tensor

from pyops.reference.segmentation import upsample

Size = tuple[int, int]


def resized_logits(
    masks: Tensor,
    image_size: Size,
    *,
    padded_size: Size | None = None,
    input_size: Size | None = None,
    input_offset: Size | None = None,
) -> Tensor:
    """Computes the full-size logits, `[..., H, W]`, that the mask ops never store.

    The arguments are those of [`pyops.resize_masks`][].
    """
    logits = masks if masks.dim() == 4 else masks.flatten(0, -3)[:, None]
    if padded_size is not None and input_size is not None:
        (top, left), (height, width) = input_offset or (0, 0), input_size
        logits = upsample(logits, padded_size)[..., top : top + height, left : left + width]
    return upsample(logits, image_size).reshape(*masks.shape[:-2], *image_size)


def box_masks(boxes: Tensor, image_size: Size) -> Tensor:
    """Draws each box as a mask.

    Args:
        boxes: `[..., 4]` rows of (x1, y1, x2, y2).
        image_size: The (H, W) of the masks.

    Returns:
        Bool masks, `[..., H, W]`, set where `x1 <= x < x2` and `y1 <= y < y2`.
    """
    x1, y1, x2, y2 = boxes[..., None, None].unbind(-3)
    y = torch.arange(image_size[0], device=boxes.device)[:, None]
    x = torch.arange(image_size[1], device=boxes.device)
    return ((x1 <= x) & (x < x2)) & ((y1 <= y) & (y < y2))


def resize_masks(
    masks: Tensor,
    image_size: Size,
    threshold: float = 0.0,
    *,
    boxes: Tensor | None = None,
    **sizes: Size | None,
) -> Tensor:
    """[`pyops.resize_masks`][] from full-size logits."""
    images = resized_logits(masks, image_size, **sizes) > threshold
    return images if boxes is None else images & box_masks(boxes, image_size)


def _first_and_last(is_set: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the first and last True along the last axis, or zeros if there is none."""
    positions = torch.arange(is_set.shape[-1], device=is_set.device)
    last = (is_set * positions).amax(-1)
    # Not `argmax`: compiled for several threads, it can return garbage for a row of zero bytes.
    return positions.where(is_set, last[..., None]).amin(-1), last


def mask_statistics(
    masks: Tensor,
    image_size: Size,
    threshold: float = 0.0,
    *,
    stability_offset: float = 1.0,
    **sizes: Size | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """[`pyops.mask_statistics`][] from full-size logits, as a plain tuple."""
    logits, plane = resized_logits(masks, image_size, **sizes), (-2, -1)
    is_set = logits > threshold
    areas = is_set.sum(plane)
    (left, right), (top, bottom) = _first_and_last(is_set.any(-2)), _first_and_last(is_set.any(-1))
    dtype = torch.promote_types(masks.dtype, torch.float32)
    scores = logits.sigmoid().where(is_set, 0).sum(plane, dtype=dtype)
    strict = (logits > threshold + stability_offset).sum(plane)
    loose = (logits > threshold - stability_offset).sum(plane)
    boxes = torch.stack([left, top, right, bottom], dim=-1).float()
    return areas, boxes, scores / areas.clamp(min=1), strict.to(dtype) / loose.clamp(min=1)


def merge_masks(
    masks: Tensor,
    scores: Tensor,
    image_size: Size,
    threshold: float = 0.0,
    *,
    activation: str = "sigmoid",
    **sizes: Size | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """[`pyops.merge_masks`][] from full-size logits, as a plain tuple."""
    logits = resized_logits(masks, image_size, **sizes)
    is_set = logits > threshold
    levels = {"identity": logits, "step": is_set}.get(activation)
    bids = scores[..., None, None] * (logits.sigmoid() if levels is None else levels)
    indices = bids.max(-3).indices
    inside = is_set.gather(-3, indices.unsqueeze(-3)).squeeze(-3)

    def count_won(pixels: Tensor) -> Tensor:
        counts = indices.new_zeros(scores.shape)
        return counts.scatter_add(-1, indices.flatten(-2), pixels.flatten(-2).long())

    won_areas = count_won(torch.ones_like(inside))
    return indices, inside, is_set.sum((-2, -1)), won_areas, count_won(inside)
