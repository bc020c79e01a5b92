"""The IoU of rotated boxes from their polygons or covariances, and NMS from a table of IoUs."""

import torch
from torch import Tensor


def box_iou_rotated(a: Tensor, b: Tensor, *, overlap: str = "exact") -> Tensor:
    """[`pyops.box_iou_rotated`][] from polygons or covariances, for boxes with positive sides."""
    b = b.to(a.dtype)
    return _exact_iou(a, b) if overlap == "exact" else _prob_iou(a, b)


def nms_rotated(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    idxs: Tensor | None = None,
    overlap: str = "exact",
    greedy: bool = True,
) -> Tensor:
    """[`pyops.nms_rotated`][] from the whole table of IoUs."""
    overlapping = box_iou_rotated(boxes, boxes, overlap=overlap) > iou_threshold
    if idxs is not None:
        overlapping &= idxs[:, None] == idxs
    return suppress(overlapping, scores, greedy)


def suppress(overlapping: Tensor, scores: Tensor, greedy: bool) -> Tensor:
    """The kept indices, best first, given whether each box overlaps each other too much."""
    order = scores.argsort(descending=True, stable=True)
    suppresses = overlapping[order][:, order].triu(1)
    if not greedy:
        return order[~suppresses.any(0)]
    is_kept = torch.ones_like(order, dtype=torch.bool)
    for rank in range(len(order)):
        if is_kept[rank]:
            is_kept &= ~suppresses[rank]
    return order[is_kept]


def _prob_iou(a: Tensor, b: Tensor) -> Tensor:
    def covariance(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        along, across = boxes[..., 2] ** 2 / 12, boxes[..., 3] ** 2 / 12
        cos, sin = boxes[..., 4].cos(), boxes[..., 4].sin()
        xy = (along - across) * cos * sin
        return along * cos**2 + across * sin**2, along * sin**2 + across * cos**2, xy

    a = a[:, None]
    xx, yy, xy = ((one + two) / 2 for one, two in zip(covariance(a), covariance(b), strict=True))
    determinant = xx * yy - xy**2
    dx, dy = a[..., 0] - b[..., 0], a[..., 1] - b[..., 1]
    mahalanobis = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / determinant
    geometric_mean = (a[..., 2] * a[..., 3] / 12) * (b[..., 2] * b[..., 3] / 12)
    bhattacharyya = (-mahalanobis / 8).exp() * (geometric_mean / determinant).sqrt()
    return 1 - (1 - bhattacharyya).clamp(min=0).sqrt()


def _exact_iou(a: Tensor, b: Tensor) -> Tensor:
    """Clips each box of `b` by the four sides of each box of `a`. Points are complex numbers."""
    a = a[:, None]
    signs = a.new_tensor([[1, -1, -1, 1], [1, 1, -1, -1]]) / 2
    corners = torch.complex(b[:, 2:3] * signs[0], b[:, 3:4] * signs[1])
    centres = torch.complex(b[:, 0:1] - a[..., 0:1], b[:, 1:2] - a[..., 1:2])
    polygon = centres * (-1j * a[..., 4:]).exp() + corners * (1j * (b[:, 4:] - a[..., 4:])).exp()
    for side in (2, 3, 2, 3):
        polygon = _clip(polygon, a[..., side, None] / 2) * 1j
    both = (polygon.conj() * polygon.roll(-1, -1)).imag.sum(-1).clamp(min=0) / 2
    return both / (a[..., 2] * a[..., 3] + b[:, 2] * b[:, 3] - both)


def _clip(polygon: Tensor, limit: Tensor) -> Tensor:
    """The part left of x = limit. Corners beyond it move onto that line, and enclose no area."""
    step = polygon.roll(-1, -1) - polygon
    fraction = ((limit - polygon.real) / step.real).nan_to_num(0).clamp(0, 1)
    points = torch.stack([polygon, polygon + fraction * step], -1).flatten(-2)
    return torch.complex(points.real.minimum(limit), points.imag)
