"""Deformable attention from its definition, tap by tap."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


def deformable_attention(
    value: Tensor,
    spatial_shapes: Sequence[Sequence[int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *,
    points_per_level: Sequence[int] | None = None,
) -> Tensor:
    """[`pyops.deformable_attention`][] from its definition, with `spatial_shapes` as a list."""
    if points_per_level is None:
        points_per_level = [sampling_locations.shape[4]] * len(spatial_shapes)
        sampling_locations = sampling_locations.flatten(3, 4)
        attention_weights = attention_weights.flatten(3, 4)
    images, cells, heads, _ = value.shape
    device = value.device

    # The height, width and first cell of each point's level.
    sides = torch.tensor(spatial_shapes, dtype=torch.int64).view(-1, 2)
    areas = sides.prod(1, keepdim=True)
    levels = torch.cat([sides, areas.cumsum(0) - areas], dim=1)
    repeats = torch.tensor(points_per_level, dtype=torch.int64)
    height, width, start = levels.repeat_interleave(repeats, dim=0).to(device).unbind(1)

    x = sampling_locations[..., 0].to(value.dtype) * width - 0.5
    y = sampling_locations[..., 1].to(value.dtype) * height - 0.5
    reaches = (x >= -1) & (x < width) & (y >= -1) & (y < height)
    x, y = x.where(reaches, 0), y.where(reaches, 0)
    weights = attention_weights.to(value.dtype).where(reaches, 0)

    # Taps that are off the map read one more cell, of zeros.
    padded = torch.nn.functional.pad(value, (0, 0, 0, 0, 0, 1))
    image = torch.arange(images, device=device)[:, None, None, None]
    head = torch.arange(heads, device=device)[:, None]
    top, left = y.detach().floor(), x.detach().floor()
    rows = (top, 1 - (y - top)), (top + 1, y - top)
    columns = (left, 1 - (x - left)), (left + 1, x - left)
    sums = []
    for (row, row_share), (column, column_share) in itertools.product(rows, columns):
        on_map = reaches & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        cell = (start + row.long() * width + column.long()).where(on_map, cells)
        factor = weights * row_share * column_share
        sums.append((padded[image, cell, head] * factor[..., None]).sum(3))
    return torch.stack(sums).sum(0).flatten(2)
