"""RoIAlign through `grid_sample`."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def _axis(low: Tensor, extent: Tensor, count: int, size: int) -> tuple[Tensor, Tensor]:
    """`count` evenly spread samples per box, in grid_sample's units, and which are on the map."""
    steps = (torch.arange(count, dtype=low.dtype, device=low.device) + 0.5) / count
    position = low[:, None] + steps * extent[:, None]
    return (2 * position + 1) / size - 1, (position >= -1) & (position <= size)


def _pool(
    image: Tensor, corner: Tensor, extent: Tensor, bins: tuple[int, int], grid: tuple[int, int]
) -> Tensor:
    """Pools boxes that share a [C, H, W] image and a number of samples per bin."""
    y, keep_y = _axis(corner[:, 1], extent[:, 1], bins[0] * grid[0], image.shape[1])
    x, keep_x = _axis(corner[:, 0], extent[:, 0], bins[1] * grid[1], image.shape[2])
    points = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
    samples = F.grid_sample(
        image[None], points.flatten(0, 1)[None], padding_mode="border", align_corners=False
    )
    samples = samples[0].unflatten(1, points.shape[:2]) * (keep_y[:, :, None] & keep_x[:, None, :])
    return F.avg_pool2d(samples, grid).transpose(0, 1)


def roi_align(
    input: Tensor,
    boxes: Tensor,
    output_size: tuple[int, int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """[`pyops.roi_align`][] through `grid_sample` and `avg_pool2d`."""
    corners = boxes[:, 1:].to(input.dtype) * spatial_scale - (0.5 if aligned else 0.0)
    corner, extent = corners[:, :2], corners[:, 2:] - corners[:, :2]
    if not aligned:
        extent = extent.clamp(min=1)

    groups: dict[tuple[int, int, int], list[int]] = {}
    for k, (image, (width, height)) in enumerate(
        zip(boxes[:, 0].tolist(), extent.tolist(), strict=True)
    ):
        grid = (math.ceil(height / output_size[0]), math.ceil(width / output_size[1]))
        if sampling_ratio > 0:
            grid = (sampling_ratio, sampling_ratio)
        if min(grid) > 0:
            groups.setdefault((int(image), *grid), []).append(k)

    # The empty sum keeps the result in the input's autograd graph even if no box reads it.
    output = input.new_zeros(len(boxes), input.shape[1], *output_size) + input[:0].sum()
    images = input.unbind()
    for (image, grid_y, grid_x), rows in groups.items():
        output[rows] = _pool(
            images[image], corner[rows], extent[rows], output_size, (grid_y, grid_x)
        )
    return output


def multiscale_roi_align(
    features: Sequence[Tensor],
    boxes: Tensor,
    output_size: tuple[int, int],
    spatial_scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    canonical_scale: float = 224,
    canonical_level: float = 4,
    levels: Tensor | None = None,
) -> Tensor:
    """[`pyops.multiscale_roi_align`][], one level at a time.

    Each level's stride must be twice the last one's, unless `levels` is given.
    """
    if levels is None:
        side = (boxes[:, 3:] - boxes[:, 1:3]).prod(dim=1).clamp(min=0).sqrt()
        octave = (canonical_level + torch.log2(side / canonical_scale) + 1e-6).floor()
        levels = (octave + round(math.log2(spatial_scales[0]))).clamp(0, len(features) - 1)
    output = features[0].new_zeros(len(boxes), features[0].shape[1], *output_size)
    for level, (feature, scale) in enumerate(zip(features, spatial_scales, strict=True)):
        rows = levels == level
        output[rows] = roi_align(feature, boxes[rows], output_size, scale, sampling_ratio, aligned)
    return output
