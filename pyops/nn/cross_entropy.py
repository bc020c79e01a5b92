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
    """`pyops.cross_entropy` as a module: torch's constructor, and `gamma`."""

    def forward(self, input: Tensor, target: Tensor, pixel_weight: Tensor | None = None) -> Tensor:
        return cross_entropy(input, target, pixel_weight=pixel_weight, **self._options())


class UpsampleCrossEntropyLoss(_FocalLoss):
    """`pyops.upsample_cross_entropy` as a module. It also takes `align_corners`."""

    def __init__(self, *args: Any, align_corners: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.align_corners = align_corners

    def forward(self, input: Tensor, target: Tensor, pixel_weight: Tensor | None = None) -> Tensor:
        return upsample_cross_entropy(
            input,
            target,
            align_corners=self.align_corners,
            pixel_weight=pixel_weight,
            **self._options(),
        )
