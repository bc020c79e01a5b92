"""Cross-entropy of a sigmoid for each logit, plain or focal, with a fused resize."""

from typing import get_args

from torch import Tensor

from pyops.ops._arguments import describe, require_constants, tensor
from pyops.ops._class_sums import class_sums, loss_from_sums
from pyops.ops._tracing import fx_leaf
from pyops.ops.cross_entropy import Reduction

_OP = "binary_cross_entropy"
_REDUCTIONS = get_args(Reduction)


@fx_leaf
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int | None = None,
    pos_weight: Tensor | None = None,
    pixel_weight: Tensor | None = None,
    gamma: float = 0.0,
    alpha: float | None = None,
    reduction: Reduction = "mean",
    align_corners: bool = False,
) -> Tensor:
    """Sigmoid cross-entropy of each logit, or with `gamma` and `alpha` the sigmoid focal loss.

    It equals torch's `binary_cross_entropy_with_logits` and torchvision's `sigmoid_focal_loss`.

    Args:
        input: Logits, `[N, C, *spatial]`, or any shape that `target` has too. `[N, C, h, w]` logits
            are resized bilinearly to the target's size, and never stored at that size.
        target: Hard or soft targets from 0 to 1, of any type, with the input's channels. For one
            channel the channel axis is optional. For several, `[N, *spatial]` or `[N, 1, *spatial]`
            is read as class indices.
        ignore_index: Elements with this target have no loss and no gradient.
        pos_weight: A factor for the positive term. It has one value, or one for each channel in
            dimension 1, as `[C]` or `[C, 1, ...]`.
        pixel_weight: A factor for each pixel, floating or bool. It has the target's size, with or
            without the channels.
        gamma: The focal exponent. Each loss is multiplied by `(1 - p_t) ** gamma`, where `p_t` is
            the probability of the target.
        alpha: The focal loss's factor for positives, from 0 to 1. Negatives get `1 - alpha`.
        reduction: `"mean"`, `"mean_all"`, `"sum"` or `"none"`, as in [`pyops.cross_entropy`][].
            Each channel of each pixel is one element.
        align_corners: How the logits are resized, as in `torch.nn.functional.interpolate`.

    Returns:
        A scalar, or with `reduction="none"` a loss for each resized logit. It is float32 for 16-bit
        logits, and is differentiable in `input`.

    Raises:
        ValueError: If the target or a weight requires a gradient. Also if a target is out of range
            and is not `ignore_index`, which on CUDA a later call raises.
    """
    input, target = tensor(_OP, "input", input), tensor(_OP, "target", target)
    require_constants(_OP, target=target, pos_weight=pos_weight, pixel_weight=pixel_weight)
    if reduction not in _REDUCTIONS:
        raise ValueError(f"{_OP}: reduction must be one of {_REDUCTIONS}, got {reduction!r}")
    if pos_weight is not None:
        pos_weight = _per_channel(pos_weight, input)
    is_elementwise = _is_elementwise(input, target, pos_weight, pixel_weight)
    is_table = not is_elementwise and _is_table(input, target, pixel_weight)
    arrange = _as_one_plane if is_elementwise else _as_one_image if is_table else _as_it_is
    logits = arrange(input)
    if pos_weight is not None and pos_weight.shape[0] == 1 and logits.dim() > 1:
        pos_weight = pos_weight.expand(logits.shape[1])
    result = class_sums(
        logits,
        arrange(target),
        "sigmoid",
        pos_weight=pos_weight,
        pixel_weight=None if pixel_weight is None else arrange(pixel_weight),
        ignore_index=ignore_index,
        align_corners=align_corners,
        gamma=gamma,
        alpha=alpha,
        summed=reduction != "none",
    )
    if reduction == "none":
        return result.view(input.shape) if is_elementwise else result[0].t() if is_table else result
    loss = loss_from_sums(result, mean=reduction == "mean")
    if reduction != "mean_all" or target.numel() == 0:
        return loss
    target_channels = target.shape[1] if target.dim() == input.dim() > 1 else 1
    channels = input.shape[1] if input.dim() > 1 else 1
    return loss / (target.numel() // target_channels * channels)


def _per_channel(pos_weight: Tensor, input: Tensor) -> Tensor:
    """[C] or [1], from a shape that torch would broadcast over dimension 1, or from [C]."""
    if pos_weight.dim() == 1:
        return pos_weight
    missing = input.dim() - pos_weight.dim()
    if missing < 0 or any(
        size != 1 for dim, size in enumerate(pos_weight.shape, missing) if dim != 1
    ):
        raise ValueError(
            f"{_OP}: pos_weight must have one value, or one for each channel in dimension 1, "
            f"got {describe(pos_weight)} for {describe(input)}"
        )
    return pos_weight.flatten()


def _is_elementwise(
    input: Tensor, target: Tensor, pos_weight: Tensor | None, pixel_weight: Tensor | None
) -> bool:
    """Whether the logits are no images, and their axes mean nothing, as for [N, anchors, C]."""
    if input.dim() > 3 or (pos_weight is not None and pos_weight.shape[0] != 1):
        return False
    return all(other is None or other.shape == input.shape for other in (target, pixel_weight))


def _is_table(input: Tensor, target: Tensor, pixel_weight: Tensor | None) -> bool:
    """Whether these are a classifier's [N, C] logits, with rows to match."""
    if input.dim() != 2:
        return False
    shapes = input.shape, input.shape[:1], (input.shape[0], 1)
    return all(other is None or other.shape in shapes for other in (target, pixel_weight))


# The kernels vectorise over an image's pixels, so logits that have few are arranged to have many.
def _as_one_plane(values: Tensor) -> Tensor:
    return values.reshape(1, 1, -1)


def _as_one_image(rows: Tensor) -> Tensor:
    return rows.t()[None]


def _as_it_is(values: Tensor) -> Tensor:
    return values
