"""Backbones from timm, and the necks and decoders that several models share."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool

from pyops.models.common.model import STRIDE

#: The channels of a detector's pyramid and heads.
WIDTH = 128


class Backbone(nn.Module):
    """A timm network and its input normalisation. `options` go to `timm.create_model`."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, pretrained: bool, **options: Any) -> None:
        super().__init__()
        try:
            self.net: Any = timm.create_model(name, pretrained=pretrained, **options)
        except Exception as error:  # The hub's client has many types of its own.
            raise ValueError(
                f"timm could not give the backbone {name!r} (with pretrained=False it needs no "
                f"download): {error}"
            ) from error
        for key in "mean", "std":
            self.register_buffer(key, torch.tensor(self.net.pretrained_cfg[key])[:, None, None])

    def normalised(self, photos: Tensor) -> Tensor:
        fits = photos.dim() == 4 and not (photos.shape[2] % STRIDE or photos.shape[3] % STRIDE)
        if not (fits and photos.shape[1] == 3 and photos.is_floating_point()):
            raise ValueError(
                f"photos must be floating, [N, 3, H, W], with sides in multiples of {STRIDE}, "
                f"got {photos.dtype} of shape {list(photos.shape)}"
            )
        return ((photos - self.mean) / self.std).contiguous(memory_format=torch.channels_last)


class Pyramid(Backbone):
    """The backbone's maps from stride `finest` to 32, finest first."""

    def __init__(self, name: str, pretrained: bool, finest: int) -> None:
        super().__init__(name, pretrained, features_only=True)
        strides = self.net.feature_info.reduction()
        if finest not in strides or strides[-1] != STRIDE:
            raise ValueError(f"backbone must have strides {finest} to {STRIDE}, got {strides}")
        self.first = strides.index(finest)
        self.channels: list[int] = self.net.feature_info.channels()[self.first :]

    def forward(self, photos: Tensor) -> list[Tensor]:
        return self.net(self.normalised(photos))[self.first :]


def group_norm(channels: int) -> nn.GroupNorm:
    """Detectors use this, because their batches are too small for batch statistics."""
    return nn.GroupNorm(8, channels)


class FeaturePyramid(nn.Module):
    """Maps "0", "1" and so on from stride `finest` to 32, and "pool" at 64 (Lin et al., 2017)."""

    out_channels = WIDTH

    def __init__(self, name: str, pretrained: bool, finest: int, finest_only: bool = False) -> None:
        super().__init__()
        self.body = Pyramid(name, pretrained, finest)
        self.fpn = FeaturePyramidNetwork(self.body.channels, WIDTH, LastLevelMaxPool(), group_norm)
        if finest_only:  # Distributed training fails on a parameter that gets no gradient.
            for level in range(1, len(self.body.channels)):
                self.fpn.layer_blocks[level] = nn.Identity()

    def forward(self, photos: Tensor) -> dict[str, Tensor]:
        return self.fpn({str(level): features for level, features in enumerate(self.body(photos))})


def convolution(inputs: int, outputs: int, size: int = 3) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class SkipDecoder(nn.Module):
    """U-Net's expanding path: doubles the size, joins the finer map, convolves, and so on."""

    def __init__(self, channels: Sequence[int], outputs: int) -> None:
        super().__init__()
        widths = [128, 128, 64, 48, 24][: len(channels)]
        self.start = convolution(channels[-1], widths[0], 1)
        self.steps = nn.ModuleList(
            nn.Sequential(convolution(before + skip, width), convolution(width, width))
            for before, skip, width in zip(widths, channels[-2::-1], widths[1:], strict=False)
        )
        self.head = nn.Conv2d(widths[-1], outputs, 1)

    def forward(self, maps: list[Tensor]) -> Tensor:
        x = self.start(maps[-1])
        for step, skip in zip(self.steps, maps[-2::-1], strict=True):
            x = step(torch.cat([F.interpolate(x, skip.shape[2:]).to(skip.dtype), skip], dim=1))
        return self.head(x)
