"""CenterNet (Zhou, Wang and Krähenbühl, 2019): objects as the peaks of a heatmap."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert

import pyops
from pyops.models.common.backbones import Pyramid, SkipDecoder
from pyops.models.common.model import BACKBONE, Detections, Example, at_least
from pyops.models.common.resizing import Resize
from pyops.models.detection.one_stage import MAX_DETECTIONS, MIN_SCORE, OneStage

_STRIDE, _WIDTH = 4, 64
# A Gaussian covers the shifts of a box that keep this IoU with it.
_MIN_IOU = 0.5
# Below exp of this, the product of two factors would be subnormal, and slow.
_MIN_EXPONENT = -40.0


def radius(sides: Tensor) -> Tensor:
    """The diagonal shift at which a box of these [N, 2] sides has an IoU of `_MIN_IOU`."""
    half = sides.sum(dim=1) / 2
    return half - (half**2 - sides.prod(dim=1) * (1 - _MIN_IOU) / (1 + _MIN_IOU)).sqrt()


def centre_heatmaps(cells: Tensor, sigmas: Tensor, classes: Tensor, shape: torch.Size) -> Tensor:
    """[C, H, W] targets: for each class, the highest of the Gaussians on its objects' cells.

    `pyops.render_heatmaps` takes one sigma, and here sigma differs between the N objects.
    """

    def profiles(centres: Tensor, length: int) -> Tensor:
        distances = torch.arange(length, device=cells.device) - centres[:, None]
        return ((distances / sigmas[:, None]).square() * -0.5).clamp(min=_MIN_EXPONENT).exp()

    peaks = profiles(cells[:, 1], shape[1])[:, :, None] * profiles(cells[:, 0], shape[2])[:, None]
    maps = classes[:, None, None].expand_as(peaks)
    return peaks.new_zeros(shape).scatter_reduce_(0, maps, peaks, "amax")


def focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """CornerNet's focal loss, summed. It penalises a false peak less near a true one."""
    probability = logits.sigmoid()
    peaks = (1 - probability) ** 2 * F.logsigmoid(logits)
    others = (1 - targets).square().square() * probability**2 * F.logsigmoid(-logits)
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
        self.heads = nn.ModuleList(nn.Conv2d(_WIDTH, outputs, 1) for outputs in (2, 2, num_classes))
        for head, start in zip(self.heads, (0.5, 2.5, -5), strict=True):
            nn.init.constant_(head.get_parameter("bias"), start)

    def forward(self, photos: Tensor) -> Tensor:
        parts = self.decoder(self.backbone(photos)).relu().chunk(3, dim=1)
        return torch.cat([head(part) for head, part in zip(self.heads, parts, strict=True)], dim=1)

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
        xy, scores, classes = pyops.heatmap_peaks(maps[None, 4:].sigmoid(), MAX_DETECTIONS)
        xy, classes, scores = [column[scores > MIN_SCORE] for column in (xy, classes, scores)]
        x, y = xy.long().T
        offsets, log_sides = maps[:4, y, x].T.split(2, dim=1)
        boxes = box_convert(torch.cat([xy + offsets, log_sides.exp()], dim=1), "cxcywh", "xyxy")
        return {"boxes": boxes * _STRIDE, "labels": classes + 1, "scores": scores}
