"""Mask paste through `grid_sample` over the whole image, which is detectron2's method on a GPU."""

import torch
import torch.nn.functional as F
from torch import Tensor


def paste_masks(
    masks: Tensor,
    boxes: Tensor,
    image_size: tuple[int, int],
    threshold: float | None = 0.5,
    *,
    convention: str,
) -> Tensor:
    """[`pyops.paste_masks`][] through `grid_sample` over the whole image, for `[N, h, w]` masks."""
    low, high = boxes[:, :2], boxes[:, 2:]
    if convention == "torchvision":
        half = (high - low) * 0.5 * ((masks.shape[2] + 2) / masks.shape[2])
        centre = (high + low) * 0.5
        low, high = (centre - half).trunc(), (centre + half).trunc() + 1
        masks = F.pad(masks, (1, 1, 1, 1))
    low, high = low.to(masks.dtype), high.to(masks.dtype)

    def axis(dim: int, size: int) -> Tensor:
        centres = torch.arange(size, dtype=masks.dtype, device=masks.device) + 0.5
        extent = (high - low)[:, dim, None]
        outside = torch.full_like(extent, 4.0)
        return torch.where(extent > 0, (centres - low[:, dim, None]) / extent * 2 - 1, outside)

    x, y = axis(0, image_size[1])[:, None, :], axis(1, image_size[0])[:, :, None]
    grid = torch.stack(torch.broadcast_tensors(x, y), dim=-1)
    images = F.grid_sample(masks[:, None], grid, align_corners=False)[:, 0]
    if convention == "torchvision":
        images = images * (x.abs() < 1) * (y.abs() < 1)
    if threshold is None:
        return images
    return images > threshold if convention == "torchvision" else images >= threshold
