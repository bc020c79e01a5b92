"""A classifier run at every position at once, as in OverFeat (Sermanet et al., 2014)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyops.models.common.backbones import Backbone
from pyops.models.common.model import BACKBONE, STRIDE, Segmenter


class SlidingClassifier(Segmenter):
    """`forward` is a class heat map: for each cell, the logits of the window that is centred on it.

    The classifier's global pooling becomes a sliding one, and its fully connected layer a
    convolution with the same weights. Without `num_classes` it keeps the classes that it has.
    """

    backbone: Backbone

    def __init__(
        self,
        num_classes: int | None = None,
        window: int = 224,
        backbone: str = BACKBONE,
        pretrained: bool = True,
        loss: str = "cross_entropy",
    ) -> None:
        if window < STRIDE or window % (2 * STRIDE) != STRIDE:
            raise ValueError(f"window must be an odd multiple of {STRIDE}, got {window}")
        network = Backbone(backbone, pretrained, num_classes=num_classes)
        net, linear = network.net, network.net.get_classifier()
        with torch.no_grad():
            maps = net.eval().forward_features(torch.rand(1, 3, window, window))
            is_linear = isinstance(linear, nn.Linear) and maps.shape[:2] == (1, linear.in_features)
            logits = net.forward_head(maps)
            is_plain = is_linear and torch.allclose(logits, linear(maps.mean((2, 3))), atol=1e-3)
        if not is_plain:
            raise ValueError(f"backbone must end in a mean and one linear layer, got {backbone!r}")

        super().__init__(linear.out_features, loss)
        net.reset_classifier(0)
        self.backbone, self.cells = network.train(), window // STRIDE
        self.head = nn.Conv2d(linear.in_features, linear.out_features, 1)
        self.head.load_state_dict({"weight": linear.weight[..., None, None], "bias": linear.bias})

    def forward(self, photos: Tensor) -> Tensor:
        maps = self.backbone.net.forward_features(self.backbone.normalised(photos))
        pooled = F.avg_pool2d(maps, self.cells, 1, self.cells // 2, count_include_pad=False)
        return self.head(pooled)
