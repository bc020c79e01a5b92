"""CenterNet (Zhou, Wang and Krähenbühl, 2019): objects as the peaks of a heatmap."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert

import pyops
from pyops.models._one_stage import LEAST, MOST, OneStage
from pyops.models._parts import Pyramid, SkipDecoder
from pyops.models._resizing import Resize
from pyops.models.base import BACKBONE, Detections, Example, at_least

_STRIDE, _WIDTH = 4, 64
# A Gaussian covers the shifts of a box that keep this IoU with it.
_OVERLAP = 0.5
# Below exp of this, the product of two factors would be subnormal, and slow.
_LEAST_EXPONENT = -40.0


def radius(sides: Tensor) -> Tensor:
    """The shift along both axes after which a box of these [N, 2] sides has that IoU."""
    half = sides.sum(dim=1) / 2
    return half - (half**2 - sides.prod(dim=1) * (1 - _OVERLAP) / (1 + _OVERLAP)).sqrt()


def centre_heatmaps(cells: Tensor, sigmas: Tensor, kinds: Tensor, shape: torch.Size) -> Tensor:
    """[C, H, W] targets: for each class, the highest of the Gaussians on its objects' cells.

    `pyops.render_heatmaps` takes one sigma, and here each of the N objects has its own.
    """

    def profiles(centres: Tensor, length: int) -> Tensor:
        distances = torch.arange(length, device=cells.device) - centres[:, None]
        return ((distances / sigmas[:, None]).square() * -0.5).clamp(min=_LEAST_EXPONENT).exp()

    peaks = profiles(cells[:, 1], shape[1])[:, :, None] * profiles(cells[:, 0], shape[2])[:, None]
    maps = kinds[:, None, None].expand_as(peaks)
    return peaks.new_zeros(shape).scatter_reduce_(0, maps, peaks, "amax")


def focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """CornerNet's, summed. A miss near a peak costs little."""
    chance = logits.sigmoid()
    peaks = (1 - chance) ** 2 * F.logsigmoid(logits)
    others = (1 - targets).square().square() * chance**2 * F.logsigmoid(-logits)
    return -peaks.where(targets == 1, others).sum()


class CenterNet(OneStage):
    """`forward` gives [N, 4 + C, H / 4, W / 4]: offsets, log sides and the centres' logits."""

    def __init__(
        self, num_classes: int, size: int = 512, backbone: str = BACKBONE, pretrained: bool = True
    ) -> None:
        super().__init__()
        at_least(1, num_classes=num_classes)
        self.transform, self.backbone = Resize(size), Pyramid(backbone, pretrained, _STRIDE)
        self.decoder = SkipDecoder(self.backbone.channels, 3 * _WIDTH)
        self.heads = nn.ModuleList(nn.Conv2d(_WIDTH, own, 1) for own in (2, 2, num_classes))
        for head, start in zip(self.heads, (0.5, 2.5, -5), strict=True):
            nn.init.constant_(head.get_parameter("bias"), start)

    def forward(self, photos: Tensor) -> Tensor:
        parts = self.decoder(self.backbone(photos)).relu().chunk(3, dim=1)
        return torch.cat([head(own) for head, own in zip(self.heads, parts, strict=True)], dim=1)

    def photo_loss(self, maps: Tensor, target: Example) -> Tensor:
        centres, sides = (box_convert(target["boxes"], "xyxy", "cxcywh") / _STRIDE).split(2, dim=1)
        height, width = maps.shape[1:]
        cells = centres.floor().clamp(min=0).minimum(centres.new_tensor([width - 1, height - 1]))
        sigmas = (2 * radius(sides) + 1) / 6
        heat = centre_heatmaps(cells, sigmas, target["labels"] - 1, maps[4:].shape)
        x, y = cells.long().T
        offsets, log_sides = maps[:4, y, x].T.split(2, dim=1)
        return (
            focal_loss(maps[4:], heat)
            + (log_sides - sides.log()).abs().sum()
            + (offsets - (centres - cells)).abs().sum() / 2
        )

    def decode(self, maps: Tensor) -> Detections:
        xy, scores, kinds = [own[0] for own in pyops.heatmap_peaks(maps[None, 4:].sigmoid(), MOST)]
        xy, kinds, scores = [own[scores > LEAST] for own in (xy, kinds, scores)]
        x, y = xy.long().T
        offsets, log_sides = maps[:4, y, x].T.split(2, dim=1)
        boxes = box_convert(torch.cat([xy + offsets, log_sides.exp()], dim=1), "cxcywh", "xyxy")
        return {"boxes": boxes * _STRIDE, "labels": kinds + 1, "scores": scores}
