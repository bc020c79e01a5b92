"""Deformable attention in those of torch's operations that export as ONNX's standard nodes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyops.ops._arguments import sum_dtype
from pyops.ops._torch import assume


def attend_with_grid_sample(
    value: Tensor,
    spatial_shapes: Any,
    locations: Tensor,
    weights: Tensor,
    points_per_level: Sequence[int] | None = None,
) -> Tensor:
    """One `GridSample` node for each level. Shapes that are a tensor stay an input of the graph."""
    images, _, heads, channels = value.shape
    queries, dtype = locations.shape[1], sum_dtype(value)
    if points_per_level is None:
        points_per_level = [int(locations.shape[4])] * int(locations.shape[3])
        locations, weights = locations.flatten(3, 4), weights.flatten(3, 4)

    # Each head of each image is one of grid_sample's images.
    planes = value.to(dtype).permute(0, 2, 3, 1).flatten(0, 1)
    grids = (2 * locations.to(dtype) - 1).transpose(1, 2).flatten(0, 1)
    weights = weights.to(dtype).transpose(1, 2).flatten(0, 1)[:, None]
    sums, first_cell, first_point = [], 0, 0
    for (height, width), count in zip(_rows(spatial_shapes), points_per_level, strict=True):
        cells, points = height * width, slice(first_point, first_point + count)
        if count > 0:
            level = planes.narrow(2, first_cell, cells)
            level = level.reshape(images * heads, channels, height, width)
            samples = F.grid_sample(level, grids[:, :, points], align_corners=False)
            sums.append((samples * weights[..., points]).sum(3))
        first_cell, first_point = first_cell + cells, first_point + count
    output = sum(sums[1:], sums[0]).reshape(images, heads * channels, queries)
    return output.transpose(1, 2).contiguous().to(value.dtype)


def _rows(shapes: Any) -> Any:
    """(height, width) of each level, in the form that the exporter at work follows."""
    if not isinstance(shapes, Tensor):
        return shapes
    if torch.jit.is_tracing():
        return [(shapes[level, 0], shapes[level, 1]) for level in range(int(shapes.shape[0]))]
    rows = shapes.tolist()
    for height, width in rows:
        assume(height > 0)
        assume(width > 0)
    return rows
