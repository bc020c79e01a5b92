"""Rotated boxes for tests, and their IoU by Shapely."""

import numpy as np
import pytest
import torch


def random_rotated(count, side=40):
    """Boxes of all sizes and angles, with centres on a square of `side`."""
    sides = torch.rand(count, 2) ** 2 * 20 + 0.5
    return torch.cat([torch.rand(count, 2) * side, sides, torch.rand(count, 1) * 14 - 7], dim=1)


def shapely_iou(a, b):
    """Corners are snapped to a fine grid, on which Shapely's overlay is robust."""
    shapely = pytest.importorskip("shapely")
    a, b = [boxes.cpu().double().numpy() for boxes in (a, b)]
    a, b = np.broadcast_arrays(a[:, None], b[None])
    # In units of the pair's longest side, from a's centre: float64 is then as good for every pair.
    unit = np.maximum(a[..., 2:4].max(-1), b[..., 2:4].max(-1))[..., None]

    def polygons(boxes):
        x, y = np.moveaxis(boxes[..., :2] - a[..., :2], -1, 0)[..., None]
        width, height, angle = np.moveaxis(boxes[..., 2:], -1, 0)[..., None]
        along, across = width * [0.5, -0.5, -0.5, 0.5], height * [0.5, 0.5, -0.5, -0.5]
        xs = x + along * np.cos(angle) - across * np.sin(angle)
        ys = y + along * np.sin(angle) + across * np.cos(angle)
        return shapely.polygons(np.stack([xs / unit, ys / unit], -1))

    first, second = polygons(a), polygons(b)
    both = shapely.area(shapely.intersection(first, second, grid_size=1e-14))
    return torch.from_numpy(both / (shapely.area(first) + shapely.area(second) - both))
