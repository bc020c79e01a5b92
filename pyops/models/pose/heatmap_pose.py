"""Top-down pose estimation by heatmaps, as in Xiao, Wu and Wei (2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pyops
from pyops.models.common.backbones import Pyramid, SkipDecoder
from pyops.models.common.model import BACKBONE, Example, Loss, Model, one_of

_PRIOR_SIDE = 12


class HeatmapPose(Model):
    """Photos are cut round one person each. Keypoints are (x, y) as fractions of such a crop.

    `forward` gives logits at stride 4, whose softmax is trained towards a Gaussian of `sigma`
    cells. With `decoding="soft_argmax"` the distance of its mean from the keypoint is added.
    """

    def __init__(
        self,
        num_keypoints: int = 17,
        decoding: str = "subpixel",
        sigma: float = 1.5,
        backbone: str = BACKBONE,
        pretrained: bool = True,
    ) -> None:
        super().__init__()
        self.decoding, self.sigma = one_of("decoding", decoding, "subpixel", "soft_argmax"), sigma
        self.backbone = Pyramid(backbone, pretrained, 4)
        self.decoder = SkipDecoder(self.backbone.channels, num_keypoints)
        # A learnt bias for each position in the crop, because convolutions ignore position.
        self.prior = nn.Parameter(torch.zeros(1, num_keypoints, _PRIOR_SIDE, _PRIOR_SIDE))

    def forward(self, photos: Tensor) -> Tensor:
        logits = self.decoder(self.backbone(photos)).float()
        # Without the factor, the prior would learn far more slowly than the logits.
        return logits + 20 * F.interpolate(self.prior, logits.shape[2:], mode="bilinear")

    def loss(self, batch: Example) -> Loss:
        """The batch has "keypoints", [N, K, 2], and "visible", [N, K]."""
        logits = self(batch["photo"])
        size, boxes = logits.shape[2:], _unit_boxes(logits)
        xy = pyops.keypoints_to_heatmap(batch["keypoints"], boxes, size, convention="torchvision")
        targets, weights = pyops.render_heatmaps(xy, size, self.sigma, batch["visible"])
        probabilities = F.normalize(targets.flatten(2), p=1, dim=2)
        losses = -(probabilities * logits.flatten(2).log_softmax(dim=2)).sum(dim=2)
        if self.decoding == "soft_argmax":
            losses = losses + (pyops.soft_argmax(logits) - xy).abs().mean(dim=2)
        return Loss((losses * weights).sum(), weights.sum())

    def predict(self, photos: Tensor) -> tuple[Tensor, Tensor]:
        """Keypoints, [N, K, 2], and each map's peak as a share of a perfect one's, [N, K]."""
        logits = self(photos)
        xy, peaks = pyops.decode_heatmaps(logits.flatten(2).softmax(dim=2).view_as(logits))
        if self.decoding == "soft_argmax":
            xy = pyops.soft_argmax(logits)
        size, boxes = logits.shape[2:], _unit_boxes(logits)
        xy = pyops.keypoints_to_image(xy, boxes, size, convention="torchvision")
        return xy, (peaks * 2 * torch.pi * self.sigma**2).clamp(max=1)


def _unit_boxes(batch: Tensor) -> Tensor:
    return batch.new_tensor([0, 0, 1, 1]).expand(len(batch), 4)
