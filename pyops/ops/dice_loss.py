"""The Dice loss and its relatives, with a fused resize and an optional cross-entropy."""

from torch import Tensor

from pyops.ops._arguments import require_constants, tensor
from pyops.ops._class_sums import Activation, class_sums, loss_from_sums
from pyops.ops._tracing import fx_leaf


@fx_leaf
def dice_loss(
    input: Tensor,
    target: Tensor,
    *,
    activation: Activation = "softmax",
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
    """The Dice, Jaccard or Tversky loss, alone or with cross-entropy added.

    By default it is one minus the mean of `2 sum(p t) / (sum(p) + sum(t))` over the classes that
    the target has. The probabilities `p` and the one-hot target `t` are never stored.

    Args:
        input: Logits, `[N, C, *spatial]`. `[N, C, h, w]` logits are resized bilinearly to the
            target's size, and never stored at that size.
        target: Under a softmax, class indices, `[N, *spatial]` or `[N, 1, *spatial]`, of an integer
            or floating type. Under a sigmoid, any target of [`pyops.binary_cross_entropy`][].
        activation: `"softmax"`, or `"sigmoid"` for binary and multi-label masks.
        ignore_index: Pixels with this target add to no sum, and have no gradient.
        smooth: A number that is added to each score's numerator and denominator.
        per_image: Whether each image has its own score for each class. If not, the sums run over
            the whole batch.
        alpha: The Tversky weight of false positives.
        beta: The Tversky weight of false negatives.
        squared: Whether `sum(p)` and `sum(t)` are sums of squares, as in V-Net.
        weight: Each class's weight, `[C]`, in the mean of the scores and in the cross-entropy.
        include_background: Whether class 0 is scored. The cross-entropy always includes it.
        skip_absent: Whether the classes that the target lacks are left out of the mean.
        cross_entropy: The factor with which the mean cross-entropy is added. Under a sigmoid it is
            the binary one.
        gamma: The focal exponent of that cross-entropy.
        align_corners: How the logits are resized, as in `torch.nn.functional.interpolate`.

    Returns:
        A scalar. It is float32 for 16-bit logits, and is differentiable in `input`.

    Raises:
        ValueError: If `gamma` is set without `cross_entropy`, `include_background` is False for one
            channel, or `target` or `weight` requires a gradient. Also if a target is out of range
            and is not `ignore_index`, which on CUDA a later call raises.
    """
    op = "dice_loss"
    require_constants(op, target=target, weight=weight)
    if gamma != 0 and cross_entropy == 0:
        raise ValueError(f"{op}: gamma must be 0 unless cross_entropy is above 0, got {gamma}")
    sums = class_sums(
        tensor(op, "input", input),
        tensor(op, "target", target),
        activation,
        ignore_index=ignore_index,
        align_corners=align_corners,
        overlap="squared" if squared else "product",
        with_loss=cross_entropy != 0,
        gamma=gamma,
    )
    return loss_from_sums(
        sums,
        weight,
        with_dice=True,
        alpha=alpha,
        beta=beta,
        smooth=smooth,
        per_image=per_image,
        skip_absent=skip_absent,
        include_background=include_background,
        cross_entropy=cross_entropy,
    )
