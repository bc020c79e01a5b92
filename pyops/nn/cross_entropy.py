from typing import Any

from torch import Tensor, nn

from pyops.ops.cross_entropy import cross_entropy, upsample_cross_entropy


def _options(loss: nn.CrossEntropyLoss) -> dict[str, Any]:
    names = "weight", "ignore_index", "reduction", "label_smoothing"
    return {name: getattr(loss, name) for name in names}


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`pyops.cross_entropy` as a module, in place of torch's."""

    def forward(self, input: Tensor, target: Tensor, pixel_weight: Tensor | None = None) -> Tensor:
        return cross_entropy(input, target, pixel_weight=pixel_weight, **_options(self))


class UpsampleCrossEntropyLoss(nn.CrossEntropyLoss):
    """`pyops.upsample_cross_entropy` as a module: torch's constructor, and `align_corners`."""

    def __init__(self, *args: Any, align_corners: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.align_corners = align_corners

    def forward(self, input: Tensor, target: Tensor, pixel_weight: Tensor | None = None) -> Tensor:
        return upsample_cross_entropy(
            input,
            target,
            align_corners=self.align_corners,
            pixel_weight=pixel_weight,
            **_options(self),
        )
