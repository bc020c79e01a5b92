"""Depth from one photo, with the losses of Eigen et al. (2014) and Ranftl et al. (2020)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyops.metrics.depth import is_measured
from pyops.models.common.backbones import Pyramid, SkipDecoder
from pyops.models.common.model import BACKBONE, Example, Loss, Model, one_of


def _mean(values: Tensor, valid: Tensor) -> Tensor:
    total = values.where(valid, 0).sum((1, 2), keepdim=True)
    return total / valid.sum((1, 2), keepdim=True).clamp(min=1)


def _standardised(depth: Tensor, valid: Tensor) -> Tensor:
    centred = depth - _mean(depth, valid)
    return centred / _mean(centred.abs(), valid).clamp(min=1e-6)


def depth_loss(loss_type: str, predicted: Tensor, target: Tensor) -> Loss:
    """Over the pixels of [N, H, W] maps whose target is measured. Each image has its own scale."""
    valid = is_measured(target)
    target = target.where(valid, 1)
    if loss_type == "l1":
        errors = (predicted - target).abs()
    elif loss_type == "scale_invariant":
        ratios = predicted.log() - target.log()
        errors = (ratios - _mean(ratios, valid)).square()
    else:
        errors = (_standardised(predicted, valid) - _standardised(target, valid)).abs()
    return Loss(errors.where(valid, 0).sum(), valid.sum())


# A loss that is invariant to scale or shift does not teach them, so scoring must fit them.
_ALIGNMENTS: dict[str, Any] = {
    "l1": "none",
    "scale_invariant": "scale",
    "scale_shift_invariant": "scale_shift",
}


class Depth(Model):
    """`forward` gives the log of the depth over `unit`, a typical depth, at stride 4."""

    unit: Tensor

    def __init__(
        self, loss: str = "scale_invariant", backbone: str = BACKBONE, pretrained: bool = True
    ) -> None:
        super().__init__()
        self.loss_type = one_of("loss", loss, *_ALIGNMENTS)
        self.alignment = _ALIGNMENTS[loss]
        self.backbone = Pyramid(backbone, pretrained, 4)
        self.decoder = SkipDecoder(self.backbone.channels, 1)
        self.register_buffer("unit", torch.tensor(1.0))

    def forward(self, photos: Tensor) -> Tensor:
        return self.decoder(self.backbone(photos)).float()

    def loss(self, batch: Example) -> Loss:
        """The batch has "depth", [N, H, W], which is 0 or not finite where it is missing."""
        predicted = self.predict(batch["photo"], batch["depth"].shape[1:])
        return depth_loss(self.loss_type, predicted / self.unit, batch["depth"] / self.unit)

    def predict(self, photos: Tensor, size: tuple[int, ...] | None = None) -> Tensor:
        """[N, H, W] depths, at `size` or else at the photos' size."""
        logs = F.interpolate(self(photos), size or photos.shape[2:], mode="bilinear")
        return self.unit * logs[:, 0].exp()
