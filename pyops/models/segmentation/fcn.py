"""FCN-32s, 16s and 8s (Long, Shelhamer and Darrell, 2015)."""

import torch.nn.functional as F
from torch import Tensor, nn

from pyops.models.common.backbones import Pyramid
from pyops.models.common.model import BACKBONE, Segmenter, one_of


class FCN(Segmenter):
    """Class scores from each map down to `stride`, summed from the coarsest up."""

    def __init__(
        self,
        num_classes: int,
        stride: int = 8,
        backbone: str = BACKBONE,
        pretrained: bool = True,
        loss: str = "cross_entropy",
    ) -> None:
        super().__init__(num_classes, loss)
        self.backbone = Pyramid(backbone, pretrained, one_of("stride", stride, 8, 16, 32))
        self.scores = nn.ModuleList(nn.Conv2d(c, num_classes, 1) for c in self.backbone.channels)
        for parameter in self.scores.parameters():
            nn.init.zeros_(parameter)

    def forward(self, photos: Tensor) -> Tensor:
        *finer, fused = [f(x) for f, x in zip(self.scores, self.backbone(photos), strict=True)]
        for scores in reversed(finer):
            fused = scores + F.interpolate(fused, scores.shape[2:], mode="bilinear")
        return fused
