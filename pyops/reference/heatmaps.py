"""Heatmap decoding in batched tensor operations."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _positions(index: Tensor, heatmaps: Tensor) -> Tensor:
    height, width = heatmaps.shape[2:]
    xy = torch.stack([index % width, index // width % height], dim=-1)
    return xy.to(torch.promote_types(heatmaps.dtype, torch.float32))


def largest_pixels(heatmaps: Tensor) -> tuple[Tensor, Tensor]:
    """Finds each map's largest pixel, as `pyops.decode_heatmaps` does with `refine="none"`.

    Args:
        heatmaps: One map for each keypoint, `[N, K, H, W]`.

    Returns:
        Positions, `[N, K, 2]`, as (x, y), and the values there, `[N, K]`.
    """
    scores, index = heatmaps.flatten(2).max(dim=2)
    return _positions(index, heatmaps), scores


def decode_heatmaps(heatmaps: Tensor, sigma: float = 2.0, radius: int = 5) -> tuple[Tensor, Tensor]:
    """[`pyops.decode_heatmaps`][] with its default refinement, in plain torch.

    Args:
        heatmaps: `[N, K, H, W]`. Each map's peak must be positive, and more than `radius` pixels
            inside the border.
        sigma: The blur's sigma.
        radius: The blur's radius, which is `blur_kernel // 2`.

    Returns:
        Positions, `[N, K, 2]`, as (x, y), and each map's largest value, `[N, K]`.
    """
    pixels = heatmaps.flatten(2)
    scores, index = pixels.max(dim=2)
    xy = _positions(index, heatmaps)
    offsets = torch.arange(-radius - 1, radius + 2, device=heatmaps.device)
    window = (offsets[:, None] * heatmaps.shape[3] + offsets).flatten()
    patches = pixels.gather(2, index[..., None] + window).unflatten(2, (len(offsets), -1)).to(xy)
    distances = (offsets - offsets[radius : radius + 3, None]).to(xy)
    blur = torch.exp(-0.5 * (distances / sigma) ** 2) * (distances.abs() <= radius)
    f = (blur @ patches @ blur.T).log().movedim((2, 3), (0, 1))

    dx, dy = (f[1, 2] - f[1, 0]) / 2, (f[2, 1] - f[0, 1]) / 2
    dxx, dyy = f[1, 2] - 2 * f[1, 1] + f[1, 0], f[2, 1] - 2 * f[1, 1] + f[0, 1]
    dxy = (f[2, 2] - f[2, 0] - f[0, 2] + f[0, 0]) / 4
    step = torch.stack([dxy * dy - dyy * dx, dxy * dx - dxx * dy], dim=-1)
    return xy + (step / (dxx * dyy - dxy**2)[..., None]).clamp(-1, 1), scores


def soft_argmax(heatmaps: Tensor, temperature: float = 1.0) -> Tensor:
    """[`pyops.soft_argmax`][] as a softmax and a matrix product."""
    weights = (heatmaps.flatten(2) / temperature).softmax(dim=2)
    pixels = torch.arange(weights.shape[2], device=heatmaps.device)
    return weights @ _positions(pixels, heatmaps)


def heatmap_peaks(heatmaps: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """[`pyops.heatmap_peaks`][] through `max_pool2d` and `topk`.

    Every image must have `k` peaks. Equal peaks come in any order.
    """
    is_peak = F.max_pool2d(heatmaps, 3, stride=1, padding=1) == heatmaps
    scores, index = heatmaps.where(is_peak, -torch.inf).flatten(1).topk(k)
    maps = index // (heatmaps.shape[2] * heatmaps.shape[3])
    return _positions(index, heatmaps), scores, maps
