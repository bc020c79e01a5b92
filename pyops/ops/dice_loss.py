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
    """One minus the mean over classes of `(2 sum(p t) + smooth) / (sum(p) + sum(t) + smooth)`.

    Neither the probabilities p nor a one-hot target t are ever stored.

    Args:
        input: logits, [N, C, *spatial]. [N, C, h, w] logits are resized bilinearly to the
            target's size, and are never stored at that size.
        target: class indices, [N, *spatial] or [N, 1, *spatial], of any type. Under a sigmoid it
            may instead be hard or soft masks with the input's channels, and for one channel it is.
        activation: "softmax", or "sigmoid" for binary and multi-label masks.
        ignore_index: the target of pixels that add to no sum, and have no gradient.
        per_image: whether each image has its own score for each class. Otherwise the batch has one.
        alpha, beta: the Tversky weights of false positives and false negatives. Both 0.5 is Dice,
            and both 1 is Jaccard.
        squared: whether sum(p) and sum(t) are of squares, as in V-Net.
        weight: [C], each class's weight in the mean, and in the cross-entropy's.
        include_background: whether class 0 is in the mean. The cross-entropy always has it.
        skip_absent: whether to leave out the classes that the target lacks. A mean over no
            classes is 0.
        cross_entropy: the factor with which the mean cross-entropy, or under a sigmoid the binary
            one, is added. It comes from the same sweep.
        gamma: the focal exponent of that cross-entropy.
        align_corners: as for `torch.nn.functional.interpolate`.

    Returns:
        A scalar. It is float32 for 16-bit logits.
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
