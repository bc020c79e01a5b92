"""The binary and Dice losses as modules."""

from typing import Any

from torch import Tensor, nn

from pyops.ops._class_sums import Activation
from pyops.ops.binary_cross_entropy import binary_cross_entropy
from pyops.ops.cross_entropy import Reduction
from pyops.ops.dice_loss import dice_loss


class _Loss(nn.Module):
    """Keeps a function's keywords as attributes, and its tensor of weights as a buffer."""

    def __init__(self, buffer: str, **options: Any) -> None:
        super().__init__()
        self._option_names = tuple(options)
        self.register_buffer(buffer, options.pop(buffer))
        for name, value in options.items():
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}


class BinaryCrossEntropyLoss(_Loss):
    """Sigmoid cross-entropy as a module. With `gamma` it is the sigmoid focal loss.

    The arguments are those of [`pyops.binary_cross_entropy`][]. `pos_weight` is kept as a buffer,
    so it moves with the module.
    """

    def __init__(
        self,
        *,
        ignore_index: int | None = None,
        pos_weight: Tensor | None = None,
        gamma: float = 0.0,
        alpha: float | None = None,
        reduction: Reduction = "mean",
        align_corners: bool = False,
    ) -> None:
        super().__init__(
            "pos_weight",
            ignore_index=ignore_index,
            pos_weight=pos_weight,
            gamma=gamma,
            alpha=alpha,
            reduction=reduction,
            align_corners=align_corners,
        )

    def forward(self, input: Tensor, target: Tensor, pixel_weight: Tensor | None = None) -> Tensor:
        """Computes the loss. The arguments are those of [`pyops.binary_cross_entropy`][]."""
        return binary_cross_entropy(input, target, pixel_weight=pixel_weight, **self._options())


class DiceLoss(_Loss):
    """The Dice, Jaccard or Tversky loss as a module.

    The arguments are those of [`pyops.dice_loss`][]. `weight` is kept as a buffer, so it moves with
    the module.
    """

    def __init__(
        self,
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
    ) -> None:
        super().__init__(
            "weight",
            activation=activation,
            ignore_index=ignore_index,
            smooth=smooth,
            per_image=per_image,
            alpha=alpha,
            beta=beta,
            squared=squared,
            weight=weight,
            include_background=include_background,
            skip_absent=skip_absent,
            cross_entropy=cross_entropy,
            gamma=gamma,
            align_corners=align_corners,
        )

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Computes the loss. The arguments are those of [`pyops.dice_loss`][]."""
        return dice_loss(input, target, **self._options())
