"""SegNet (Badrinarayanan, Kendall and Cipolla, 2017), with a ResNet as its encoder."""

import itertools

import torch.nn.functional as F
from timm.models import ResNet
from torch import Tensor, nn

from pyops.models.common.backbones import Backbone, convolution
from pyops.models.common.model import BACKBONE, Segmenter


class SegNet(Segmenter):
    """The decoder takes the encoder's last feature map, and unpools with its pooling indices."""

    backbone: Backbone

    def __init__(
        self,
        num_classes: int,
        backbone: str = BACKBONE,
        pretrained: bool = True,
        loss: str = "cross_entropy",
    ) -> None:
        super().__init__(num_classes, loss)
        self.backbone = Backbone(backbone, pretrained, num_classes=0)
        if not isinstance(net := self.backbone.net, ResNet):
            raise ValueError(f"segnet's backbone must be one of timm's ResNets, got {backbone!r}")
        # Max-pooling does the halving, in place of the stages' strides.
        for layer in [layer for stage in self._stages() for layer in stage.modules()]:
            if isinstance(layer, nn.Conv2d):
                layer.stride = (1, 1)
            elif isinstance(layer, nn.AvgPool2d):
                layer.kernel_size = layer.stride = 1
        channels = [level["num_chs"] for level in net.feature_info][::-1]
        self.start = convolution(channels[0], channels[1], 1)
        widths = itertools.pairwise([*channels[1:], 32])
        self.decoder = nn.ModuleList(itertools.starmap(convolution, widths))
        self.head = nn.Conv2d(32, num_classes, 3, padding=1)

    def _stages(self) -> list[nn.Module]:
        return [getattr(self.backbone.net, f"layer{number}") for number in (1, 2, 3, 4)]

    def forward(self, photos: Tensor) -> Tensor:
        net, pool_indices = self.backbone.net, []
        x = net.act1(net.bn1(net.conv1(self.backbone.normalised(photos))))
        for stage in self._stages():
            x, indices = F.max_pool2d(x, 2, return_indices=True)
            pool_indices.append(indices)
            x = stage(x)
        x = self.start(x)
        for step in self.decoder:
            x = step(F.max_unpool2d(x, pool_indices.pop(), (2, 2)))
        return self.head(x)
