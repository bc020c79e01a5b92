from typing import Any

from torch import Tensor, nn

from pyops.ops.cross_entropy import cross_entropy, upsample_cross_entropy


class _FocalLoss(nn.CrossEntropyLoss):
    """Torch's constructor, and the focal exponent."""

    gamma = 0.0  # For a module that was pickled without one.

    def __init__(self, *args: Any, gamma: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.gamma = gamma

    def _options(self) -> dict[str, Any]:
        names = "weight", "ignore_index", "reduction", "label_smoothing", "gamma"
        return {name: getattr(self, name) for name in names}


class CrossEntropyLoss(_FocalLoss):
    """[`pyops.cross_entropy`][] as a module. It replaces `torch.nn.CrossEntropyLoss`.

    Args:
        *args: The positional arguments of `torch.nn.CrossEntropyLoss`, starting with `weight`.
        gamma: The focal exponent. The default, 0, gives plain cross-entropy.
        **kwargs: Its keywords: `weight`, `ignore_index`, `reduction` and `label_smoothing`.
    """

    def forward(self, input: Tensor, target: Tensor, pixel_weight: Tensor | None = None) -> Tensor:
        """Computes the loss.

        Args:
            input: Logits, `[N, C, *spatial]`.
            target: Class indices, `[N, *spatial]` or `[N, 1, *spatial]`.
            pixel_weight: A factor for each pixel, of the target's size.

        Returns:
            A scalar, or `[N, *spatial]` with `reduction="none"`.
        """
        return cross_entropy(input, target, pixel_weight=pixel_weight, **self._options())


class UpsampleCrossEntropyLoss(_FocalLoss):
    """[`pyops.upsample_cross_entropy`][] as a module.

    Args:
        *args: The positional arguments of `torch.nn.CrossEntropyLoss`, starting with `weight`.
        align_corners: How the logits are resized, as in `torch.nn.functional.interpolate`.
        **kwargs: `weight`, `ignore_index`, `reduction`, `label_smoothing` and `gamma`.
    """

    def __init__(self, *args: Any, align_corners: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.align_corners = align_corners

    def forward(self, input: Tensor, target: Tensor, pixel_weight: Tensor | None = None) -> Tensor:
        """Computes the loss at the target's size.

        Args:
            input: Logits, `[N, C, h, w]`.
            target: Class indices, `[N, H, W]` or `[N, 1, H, W]`.
            pixel_weight: A factor for each pixel, of the target's size.

        Returns:
            A scalar, or `[N, H, W]` with `reduction="none"`.
        """
        return upsample_cross_entropy(
            input,
            target,
            align_corners=self.align_corners,
            pixel_weight=pixel_weight,
            **self._options(),
        )
