"""DeepPose's first stage (Toshev and Szegedy, 2014): coordinates by regression."""

import torch
from torch import Tensor, nn

from pyops.models.common.backbones import Pyramid, convolution
from pyops.models.common.model import BACKBONE, STRIDE, Example, Loss, Model

_CELLS, _WIDTH = 4, 64


class DeepPose(Model):
    """Photos are cut round one person each. Keypoints are (x, y) as fractions of such a crop."""

    def __init__(
        self, num_keypoints: int = 17, backbone: str = BACKBONE, pretrained: bool = True
    ) -> None:
        super().__init__()
        self.backbone = Pyramid(backbone, pretrained, STRIDE)
        self.neck = nn.Sequential(
            convolution(self.backbone.channels[0], _WIDTH, 1),
            nn.AdaptiveAvgPool2d(_CELLS),
            nn.Flatten(),
        )
        self.head = nn.Linear(_WIDTH * _CELLS**2, 2 * num_keypoints)

    def forward(self, photos: Tensor) -> Tensor:
        offsets = self.head(self.neck(self.backbone(photos)[0])).float()
        return 0.5 + 0.1 * offsets.unflatten(1, (-1, 2))

    def loss(self, batch: Example) -> Loss:
        """The batch has "keypoints", [N, K, 2], and "visible", [N, K]."""
        labelled = batch["visible"] > 0
        errors = (self(batch["photo"]) - batch["keypoints"]).abs().sum(dim=2)
        return Loss(errors.where(labelled, 0).sum(), labelled.sum())

    def predict(self, photos: Tensor) -> tuple[Tensor, Tensor]:
        """Keypoints, [N, K, 2], and scores. All are 1, because regression gives no confidence."""
        xy = self(photos)
        return xy, torch.ones_like(xy[..., 0])
