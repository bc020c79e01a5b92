"""Softmax cross-entropy for each pixel, with or without a fused resize of the logits."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from pyops.ops import _loss_batching
from pyops.ops._arguments import (
    empty,
    has_channels_last,
    require_constants,
    sum_dtype,
    tensor,
    without_channel_axis,
)
from pyops.ops._gradient import FOR_BACKWARD, Gradient
from pyops.ops._operator import Operator
from pyops.ops._torch import is_last_backward, is_plain_eager
from pyops.ops._tracing import fx_leaf

Reduction = Literal["mean", "mean_all", "sum", "none"]


@fx_leaf
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    pixel_weight: Tensor | None = None,
    gamma: float = 0.0,
) -> Tensor:
    """Softmax cross-entropy of each pixel, or with `gamma` the focal loss.

    It equals `torch.nn.functional.cross_entropy` on class indices, and needs none of its full-size
    temporaries.

    Args:
        input: Logits, `[N, C, *spatial]`, with at least two classes.
        target: Class indices, `[N, *spatial]` or `[N, 1, *spatial]`, of any integer type or bool.
        weight: A factor for each class, `[C]`.
        ignore_index: Pixels with this target have no loss and no gradient.
        reduction: `"mean"` divides the summed loss by the summed weights of the pixels that count.
            `"mean_all"` divides it by the number of all pixels. `"sum"` and `"none"` are torch's.
        label_smoothing: The share of each target that is spread over all classes, from 0 to 1.
        pixel_weight: A factor for each pixel, floating or bool, of the target's size. A pixel of
            weight 0 is ignored.
        gamma: The focal exponent. Each pixel's loss is multiplied by `(1 - p) ** gamma`, where `p`
            is the probability of its label.

    Returns:
        A scalar, or `[N, *spatial]` with `reduction="none"`. It is float32 for 16-bit logits, and
        is differentiable in `input`.

    Raises:
        ValueError: If a weight requires a gradient, or both `gamma` and `label_smoothing` are set.
            Also if a label is neither a class nor `ignore_index`, which on CUDA a later call
            raises.
    """
    options = ignore_index, reduction, label_smoothing, None, gamma
    return _loss("cross_entropy", input, target, weight, pixel_weight, options)


@fx_leaf
def upsample_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    align_corners: bool = False,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    pixel_weight: Tensor | None = None,
    gamma: float = 0.0,
) -> Tensor:
    """Cross-entropy of logits that are resized bilinearly to the target's size.

    It equals `torch.nn.functional.interpolate` followed by [`pyops.cross_entropy`][]. The resized
    logits are never stored, in the forward or the backward pass.

    Args:
        input: Logits, `[N, C, h, w]`, smaller or larger than the target. Volumes are not resized,
            so they must have the target's size.
        target: Class indices, `[N, H, W]` or `[N, 1, H, W]`, of any integer type or bool.
        weight: A factor for each class, `[C]`.
        align_corners: How the logits are resized, as in `interpolate`.
        ignore_index: Pixels with this target have no loss and no gradient.
        reduction: `"mean"`, `"mean_all"`, `"sum"` or `"none"`, as in `cross_entropy`.
        label_smoothing: The share of each target that is spread over all classes, from 0 to 1.
        pixel_weight: A factor for each pixel, floating or bool, of the target's size.
        gamma: The focal exponent, as in `cross_entropy`.

    Returns:
        A scalar, or `[N, H, W]` with `reduction="none"`. It is float32 for 16-bit logits, and is
        differentiable in `input`.

    Raises:
        ValueError: As `cross_entropy` does.
    """
    options = ignore_index, reduction, label_smoothing, bool(align_corners), gamma
    return _loss("upsample_cross_entropy", input, target, weight, pixel_weight, options)


def _loss(
    op: str,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pixel_weight: Tensor | None,
    options: tuple[Any, ...],
) -> Tensor:
    require_constants(op, weight=weight, pixel_weight=pixel_weight)
    input, target = tensor(op, "input", input), tensor(op, "target", target)
    if input.dim() == 1 and target.dim() == 0:
        factors = None if pixel_weight is None else pixel_weight[None]
        return _loss(op, input[None], target[None], weight, factors, options).squeeze(0)
    target = without_channel_axis(target, input.dim() - 1)
    if pixel_weight is not None:
        pixel_weight = without_channel_axis(pixel_weight, input.dim() - 1)
    # Float16 training scales its loss, so it has no use for the gradient of an unscaled one.
    early = input.requires_grad and input.dtype != torch.float16 and is_plain_eager(input)
    gradient_channels_last = has_channels_last(input) if early else None
    arguments = input, target, weight, pixel_weight, *options, gradient_channels_last
    return _cross_entropy(*arguments, False)[0]


def _fake(
    input: Tensor,
    target: Tensor,
    weight: Any,
    pixel_weight: Any,
    ignore: int,
    reduction: str,
    smoothing: float,
    align_corners: bool | None,
    gamma: float | None = None,
    gradient_channels_last: bool | None = None,
    for_backward: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    full_size = input.shape[2:] == target.shape[1:]
    possible = input.is_cpu and full_size and reduction != "none" and for_backward
    gradient, pixels = input.new_empty(0), target.numel() if for_backward else 0
    if possible and gradient_channels_last is not None:
        gradient, pixels = empty(input, input.shape, gradient_channels_last), 0
    return (
        input.new_empty(target.shape if reduction == "none" else (), dtype=sum_dtype(input)),
        input.new_empty((3 if gamma else 2, pixels), dtype=sum_dtype(input)),
        input.new_empty(2, dtype=torch.float64),
        gradient,
    )


def _fake_backward(
    grad: Tensor, statistics: Tensor, totals: Tensor, channels_last: bool, input: Tensor, *_: Any
) -> Tensor:
    return empty(input, input.shape, channels_last)


def _save(output: tuple[Tensor, ...], arguments: Any) -> dict[str, Any]:
    _, statistics, totals, unit_gradient = output
    return {
        "unit_gradient": unit_gradient,
        "statistics": statistics,
        "totals": totals,
        "channels_last": has_channels_last(arguments.input),
        **{name: getattr(arguments, name) for name in _SHARED_NAMES},
    }


def _gradient(
    grad: Tensor,
    *,
    unit_gradient: Tensor,
    statistics: Tensor,
    totals: Tensor,
    channels_last: bool,
    **shared: Any,
) -> Tensor:
    """Hands over the gradient that forward wrote, if it can. The kernel gives the same bits."""
    if unit_gradient.dim() == 1:  # Forward wrote none.
        return _backward(grad, statistics, totals, channels_last, **shared)
    if is_plain_eager(grad) and is_last_backward():
        upstream = grad.item()
        if upstream == 1:
            return unit_gradient
        # A 16-bit gradient would be rounded twice, and infinity would spoil an ignored pixel's 0.
        if unit_gradient.dtype == grad.dtype and math.isfinite(upstream):
            return unit_gradient.mul_(upstream)
    with torch.no_grad():
        _, statistics, totals, _ = _cross_entropy(**shared, for_backward=True)
    return _backward(grad, statistics, totals, channels_last, **shared)


# The arguments that both operators take.
_ARGUMENTS = (
    "Tensor input, Tensor target, Tensor? weight, Tensor? pixel_weight, int ignore_index, "
    "str reduction, float label_smoothing, bool? align_corners, float? gamma=None"
)
_SHARED_NAMES = [argument.split()[1].partition("=")[0] for argument in _ARGUMENTS.split(", ")]
_backward = Operator(
    "cross_entropy_backward(Tensor grad, Tensor statistics, Tensor totals, bool channels_last, "
    f"{_ARGUMENTS}) -> Tensor",
    _fake_backward,
    batching=_loss_batching.backward,
)
_cross_entropy = Operator(
    f"cross_entropy({_ARGUMENTS}, bool? gradient_channels_last=None, {FOR_BACKWARD}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _fake,
    batching=_loss_batching.forward,
    gradient=Gradient(
        of=("input",), save=_save, backward=_gradient, refused=("weight", "pixel_weight")
    ),
)
