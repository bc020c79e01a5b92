"""The binary and Dice losses through torch's own ops."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pyops.reference import segmentation


def _aligned(
    input: Tensor, target: Tensor, ignore_index: int | None, align_corners: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, each channel's target and whether that counts, all of one shape."""
    target = target if target.dim() == input.dim() else target.unsqueeze(1)
    target = target if target.is_floating_point() else target.long()
    if input.shape[2:] != target.shape[2:]:
        input = segmentation.upsample(input, target.shape[2:], align_corners)
    counted = torch.ones_like(target, dtype=torch.bool)
    if ignore_index is not None:
        counted = target != ignore_index
    if target.shape != input.shape:
        classes = torch.arange(input.shape[1], device=input.device)
        target = target == classes.view(-1, *[1] * (input.dim() - 2))
    return input, target.to(input.dtype).where(counted, 0), counted.expand_as(input)


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int | None = None,
    pos_weight: Tensor | None = None,
    pixel_weight: Tensor | None = None,
    gamma: float = 0.0,
    alpha: float | None = None,
    reduction: str = "mean",
    align_corners: bool = False,
) -> Tensor:
    """[`pyops.binary_cross_entropy`][] through torch's `binary_cross_entropy_with_logits`."""
    logits, masks, counted = _aligned(input, target, ignore_index, align_corners)
    if pos_weight is not None:
        pos_weight = pos_weight.view(-1, *[1] * (input.dim() - 2))
    losses = F.binary_cross_entropy_with_logits(
        logits, masks, pos_weight=pos_weight, reduction="none"
    )
    if gamma:
        miss = masks * torch.sigmoid(-logits) + (1 - masks) * torch.sigmoid(logits)
        losses = losses * miss.clamp_min(torch.finfo(miss.dtype).tiny) ** gamma
    if alpha is not None:
        losses = losses * (alpha * masks + (1 - alpha) * (1 - masks))
    weights = counted.to(input.dtype)
    if pixel_weight is not None:
        has_channels = pixel_weight.dim() == input.dim()
        weights = weights * (pixel_weight if has_channels else pixel_weight.unsqueeze(1))
    losses = losses * weights
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return _mean(losses, weights if reduction == "mean" else torch.ones_like(losses))


def _mean(weighted: Tensor, weights: Tensor) -> Tensor:
    total = weights.sum()
    return weighted.sum() / total.where(total != 0, 1)


def dice_loss(
    input: Tensor,
    target: Tensor,
    *,
    activation: str = "softmax",
    ignore_index: int | None = None,
    smooth: float = 0.0,
    per_image: bool = False,
    alpha: float = 0.5,
    beta: float = 0.5,
    squared: bool = False,
    weight: Tensor | None = None,
    include_background: bool = True,
    skip_absent: bool = True,
    cross_entropy: float = 0.0,
    gamma: float = 0.0,
    align_corners: bool = False,
) -> Tensor:
    """[`pyops.dice_loss`][] from full-size probabilities and one-hot targets."""
    logits, masks, counted = _aligned(input, target, ignore_index, align_corners)
    probabilities = (logits.softmax(1) if activation == "softmax" else logits.sigmoid()) * counted

    def total(values: Tensor) -> Tensor:
        by_image = values.unsqueeze(-1).flatten(2).sum(2)
        return by_image if per_image else by_image.sum(0, keepdim=True)

    hits = total(probabilities * masks)
    predicted, actual = [total(x.square() if squared else x) for x in (probabilities, masks)]
    denominator = 2 * (hits + alpha * (predicted - hits) + beta * (actual - hits)) + smooth
    is_empty = denominator < 1e-30
    scores = (2 * hits + smooth) / denominator.where(~is_empty, 1)
    losses = (1 - scores).where(~is_empty, (actual > 0).to(input.dtype))
    class_weights = input.new_ones(input.shape[1]) if weight is None else weight
    weights = class_weights * (actual > 0 if skip_absent else torch.ones_like(actual))
    first = 0 if include_background else 1
    loss = _mean((losses * weights)[:, first:], weights[:, first:])
    if not cross_entropy:
        return loss
    if activation == "softmax":
        labels = masks.argmax(1).where(counted[:, 0], -100)
        added = segmentation.cross_entropy(logits, labels, weight, gamma=gamma)
    else:
        factors = counted * class_weights.view(-1, *[1] * (input.dim() - 2))
        added = binary_cross_entropy(logits, masks, pixel_weight=factors, gamma=gamma)
    return loss + cross_entropy * added
