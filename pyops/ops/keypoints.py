"""From keypoints to training targets, and between image and heatmap coordinates.

These are a few broadcast operations each, so torch's own kernels do them, with gradients.
"""

import math
from typing import Literal

import torch
from torch import Tensor

from pyops.ops._arguments import Size, describe, pair, sum_dtype, tensor
from pyops.ops._tracing import fx_leaf

Convention = Literal["msra", "udp", "torchvision"]

# (shift, lost): heatmap x lies at the fraction (x + shift) / (W - lost) of its box's width.
_CONVENTIONS = {"msra": (0.0, 0), "udp": (0.0, 1), "torchvision": (0.5, 0)}
# Each axis's factor is zero below exp of this, so that no product is subnormal, and slow.
_LEAST_EXPONENT = -40.0


def _points(op: str, xy: Tensor) -> Tensor:
    if tensor(op, "xy", xy).dim() != 3 or xy.shape[2] != 2 or xy.is_complex():
        raise ValueError(f"{op}: xy must be real, of shape [N, K, 2], got {describe(xy)}")
    return xy.to(sum_dtype(xy))


def _beside(op: str, name: str, value: Tensor, shape: tuple[int, ...], xy: Tensor) -> Tensor:
    if tensor(op, name, value).shape != shape or value.device != xy.device:
        raise ValueError(
            f"{op}: {name} must have shape {list(shape)} and be on {xy.device}, "
            f"got {describe(value)} on {value.device}"
        )
    return value


def _sides(op: str, name: str, size: Size, least: int) -> tuple[int, int]:
    height, width = pair(op, name, size)
    if height < least or width < least:
        raise ValueError(f"{op}: {name} must have sides of at least {least}, got {describe(size)}")
    return height, width


@fx_leaf
def render_heatmaps(
    xy: Tensor, size: Size, sigma: float, visible: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Draws training targets: a Gaussian of height 1, centred exactly on each keypoint.

    This is mmpose's unbiased encoding. A keypoint gets an empty map and a weight of 0 if it is not
    labelled, is not finite, or is so far outside that its square of 3 sigma misses the map.

    Args:
        xy: Keypoints, `[N, K, 2]`, as (x, y) in heatmap pixels.
        size: The (H, W) of the maps.
        sigma: The Gaussians' standard deviation, in heatmap pixels.
        visible: `[N, K]`. A keypoint is labelled where this is above 0, as COCO's flags 1 and 2
            are. By default all are labelled.

    Returns:
        Two tensors. They are float32, or float64 if `xy` is.

        - The maps, `[N, K, H, W]`. They are differentiable in `xy`.
        - Each map's weight in the loss, `[N, K]`: 0 or 1.

    Raises:
        ValueError: If `sigma` is not a positive, finite number.
    """
    op = "render_heatmaps"
    xy = _points(op, xy)
    height, width = _sides(op, "size", size, 1)
    if isinstance(sigma, Tensor) or not 0 < sigma < math.inf:
        raise ValueError(f"{op}: sigma must be a positive, finite number, got {describe(sigma)}")
    x, y = xy.unbind(2)
    reach = 3 * sigma
    drawn = (xy >= -reach - 1).all(2) & (x < width + reach) & (y < height + reach)
    if visible is not None:
        drawn = drawn & (_beside(op, "visible", visible, xy.shape[:2], xy) > 0)

    def profile(centre: Tensor, length: int) -> Tensor:
        pixels = torch.arange(length, dtype=xy.dtype, device=xy.device)
        exponent = ((pixels - centre.where(drawn, 0)[..., None]) / sigma).square() * -0.5
        kept = drawn[..., None] & (exponent > _LEAST_EXPONENT)
        return exponent.clamp(min=_LEAST_EXPONENT).exp() * kept

    return profile(y, height)[..., None] * profile(x, width)[..., None, :], drawn.to(xy.dtype)


def _mapping(
    op: str, xy: Tensor, boxes: Tensor, size: Size, convention: str
) -> tuple[Tensor, Tensor, Tensor, float]:
    """The points, and the corner, pixel size and shift of each box's heatmap."""
    if convention not in _CONVENTIONS:
        raise ValueError(
            f"{op}: convention must be 'msra', 'udp' or 'torchvision', got {describe(convention)}"
        )
    shift, lost = _CONVENTIONS[convention]
    xy = _points(op, xy)
    height, width = _sides(op, "heatmap_size", size, 1 + lost)
    boxes = _beside(op, "boxes", boxes, (xy.shape[0], 4), xy).to(sum_dtype(boxes))[:, None]
    across, down = (boxes[..., 2:] - boxes[..., :2]).unbind(2)
    steps = torch.stack([across / (width - lost), down / (height - lost)], dim=2)
    return xy, boxes[..., :2], steps, shift


@fx_leaf
def keypoints_to_image(
    xy: Tensor, boxes: Tensor, heatmap_size: Size, *, convention: Convention
) -> Tensor:
    """Maps keypoints from heatmap coordinates into the image that each box was cut from.

    Args:
        xy: Keypoints, `[N, K, 2]`, as (x, y) in heatmap pixels.
        boxes: The regions that the network saw, `[N, 4]` rows of (x1, y1, x2, y2).
        heatmap_size: The (H, W) of the heatmaps.
        convention: The one that the model was trained with: `"msra"`, `"udp"` or `"torchvision"`.

    Returns:
        Keypoints in the image's pixels, `[N, K, 2]`. They are differentiable, and are float32
        unless an argument is float64.
    """
    xy, corner, steps, shift = _mapping("keypoints_to_image", xy, boxes, heatmap_size, convention)
    return (xy + shift) * steps + corner


@fx_leaf
def keypoints_to_heatmap(
    xy: Tensor, boxes: Tensor, heatmap_size: Size, *, convention: Convention
) -> Tensor:
    """Maps keypoints from the image into heatmap coordinates.

    It is the inverse of [`pyops.keypoints_to_image`][].

    Args:
        xy: Keypoints, `[N, K, 2]`, as (x, y) in the image's pixels.
        boxes: The regions that the network sees, `[N, 4]` rows of (x1, y1, x2, y2). For a box with
            no area the result is not finite.
        heatmap_size: The (H, W) of the heatmaps.
        convention: The one that the model is trained with: `"msra"`, `"udp"` or `"torchvision"`.

    Returns:
        Keypoints in heatmap pixels, `[N, K, 2]`. They are differentiable, and are float32 unless an
        argument is float64.
    """
    xy, corner, steps, shift = _mapping("keypoints_to_heatmap", xy, boxes, heatmap_size, convention)
    return (xy - corner) / steps - shift
