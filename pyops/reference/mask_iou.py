"""Mask IoU as a matrix product."""

from torch import Tensor


def mask_iou(a: Tensor, b: Tensor) -> Tensor:
    """[`pyops.mask_iou`][] of dense masks, as a matrix product. Exact for up to 2^24 pixels."""
    first, second = a.flatten(1).bool().float(), b.flatten(1).bool().float()
    intersection = first @ second.T
    return intersection / (first.sum(1)[:, None] + second.sum(1) - intersection).clamp(min=1)
