"""The pixel loss and the confusion matrix through torch's own ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    pixel_weight: Tensor | None = None,
    gamma: float = 0.0,
) -> Tensor:
    """[`pyops.cross_entropy`][] through `torch.nn.functional.cross_entropy`."""
    target = target.long()
    losses = F.cross_entropy(
        input,
        target,
        weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    counted = target != ignore_index
    if gamma:
        miss = 1 - input.softmax(1).gather(1, (target * counted).unsqueeze(1)).squeeze(1)
        losses = losses * miss.clamp_min(torch.finfo(miss.dtype).tiny) ** gamma
    weights = counted.to(input.dtype) if weight is None else weight[target * counted] * counted
    if pixel_weight is not None:
        losses, weights = losses * pixel_weight, weights * pixel_weight
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    denominator = weights.sum() if reduction == "mean" else target.numel()
    return losses.sum() / denominator if denominator else losses.sum() * 0


def upsample(input: Tensor, size: tuple[int, ...], align_corners: bool = False) -> Tensor:
    """Resizes maps bilinearly, as the losses and the mask ops do inside their kernels.

    Args:
        input: Maps, `[N, C, h, w]`.
        size: The (H, W) of the result.
        align_corners: As in `torch.nn.functional.interpolate`.

    Returns:
        The resized maps, `[N, C, H, W]`.
    """
    return F.interpolate(input, size, mode="bilinear", align_corners=align_corners)


def upsample_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    align_corners: bool = False,
    **options: Any,
) -> Tensor:
    """[`pyops.upsample_cross_entropy`][] from full-size logits."""
    return cross_entropy(
        upsample(input, target.shape[1:], align_corners), target, weight, **options
    )


def confusion_matrix(
    prediction: Tensor, target: Tensor, num_classes: int, *, ignore_index: int | None = None
) -> Tensor:
    """[`pyops.confusion_matrix`][] through `bincount`. `prediction` must be labels."""
    pairs = target.long() * num_classes + prediction.long()
    pairs = pairs.flatten() if ignore_index is None else pairs[target.long() != ignore_index]
    return torch.bincount(pairs, minlength=num_classes**2).view(num_classes, num_classes)
