"""SSD (Liu et al., 2016)."""

from typing import Any

from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.ops import Conv2dNormActivation

from pyops.models.common.backbones import WIDTH, Pyramid, group_norm
from pyops.models.common.resizing import Resize
from pyops.models.detection.torchvision_detector import FromTorchvision

# The side of each map's default boxes as a share of the photo's, and then a bound for the last.
_SCALES = [0.04, 0.1, 0.22, 0.45, 0.75, 1.05]


class _FeatureMaps(nn.Module):
    """Strides 8 to 128."""

    def __init__(self, backbone: str, pretrained: bool) -> None:
        super().__init__()
        self.body = Pyramid(backbone, pretrained, 8)
        self.necks, self.extras = [
            nn.ModuleList(
                Conv2dNormActivation(inputs, WIDTH, stride=stride, norm_layer=group_norm)
                for inputs in channels
            )
            for channels, stride in ((self.body.channels, 1), ([WIDTH] * 2, 2))
        ]
        self.out_channels = [WIDTH] * (len(self.necks) + len(self.extras))

    def forward(self, photos: Tensor) -> dict[int, Tensor]:
        maps = [neck(x) for neck, x in zip(self.necks, self.body(photos), strict=True)]
        for extra in self.extras:
            maps.append(extra(maps[-1]))
        return dict(enumerate(maps))


class SSD(FromTorchvision):
    """Photos are stretched to a square."""

    family = "ssd"

    def build(self, num_labels: int, size: int, backbone: str, pretrained: bool) -> Any:
        boxes = DefaultBoxGenerator([[2], [2, 3], [2, 3], [2, 3], [2]], scales=_SCALES)
        net = detection.ssd.SSD(_FeatureMaps(backbone, pretrained), boxes, (size, size), num_labels)
        net.transform = Resize(size, square=True)
        return net
