"""The IoU of every pair from two sets of rotated boxes."""

from typing import Literal

import torch
from torch import Tensor

from pyops.ops._arguments import constant, sum_dtype
from pyops.ops._operator import Operator
from pyops.ops._tracing import fx_leaf
from pyops.ops.mask_iou import all_pairs

Overlap = Literal["exact", "probiou"]


@fx_leaf
def box_iou_rotated(a: Tensor, b: Tensor, *, overlap: Overlap = "exact") -> Tensor:
    """The intersection over union of each box in `a` with each in `b`. It has no gradient.

    Args:
        a, b: [N, 5] and [M, 5] rows of (centre x, centre y, width, height, angle in radians).
            A positive angle turns the x axis towards the y axis, which in an image is clockwise.
        overlap: "exact" compares the rectangles. "probiou" is one minus the Hellinger distance
            between the Gaussians that have the boxes' means and covariances.

    Returns:
        [N, M], float64 if either argument is and else float32. A box with no area gives 0, and
        one that is not finite gives NaN.
    """
    op = "box_iou_rotated"
    return _box_iou_rotated(constant(op, "a", a), constant(op, "b", b), overlap)


def _fake(a: Tensor, b: Tensor, overlap: str) -> Tensor:
    dtype = torch.promote_types(sum_dtype(a), sum_dtype(b))
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)


_box_iou_rotated = Operator(
    "box_iou_rotated(Tensor a, Tensor b, str overlap) -> Tensor", _fake, batching=all_pairs
)
